"""The judge beside its peers: false alarms, misses and inconclusives, every checker with its defaults.

Usage: python scripts/judge_benchmark.py [--seed N] [--no-peers]     (the peers need torch and jax)
"""

import argparse
import warnings
from collections import Counter
from functools import partial

import numpy as np
from judge_problems import Problem, problems

from gradcheck import gradcheck


def ours(problem: Problem, seed: int) -> str:
    fn, vjp = partial(problem.fn, np), partial(problem.vjp, np)
    return gradcheck(fn, (problem.x,), vjp=vjp, seed=seed, raise_exception=False).status


def pytorch(problem: Problem, seed: int, *, fast: bool) -> str:
    import torch

    class Claimed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return problem.fn(torch, x)

        @staticmethod
        def backward(ctx, g):
            return problem.vjp(torch, g, *ctx.saved_tensors)

    torch.manual_seed(seed)
    x = torch.tensor(problem.x, requires_grad=True)
    passed = torch.autograd.gradcheck(Claimed.apply, (x,), fast_mode=fast, raise_exception=False)
    return "pass" if passed else "fail"


def jax_check_grads(problem: Problem, seed: int) -> str:
    import jax
    import jax.numpy as jnp
    from jax.test_util import check_grads

    claimed = jax.custom_vjp(lambda x: problem.fn(jnp, x))
    claimed.defvjp(lambda x: (problem.fn(jnp, x), x), lambda x, g: (problem.vjp(jnp, g, x),))
    with jax.enable_x64(problem.x.dtype == np.float64):
        try:
            # A custom vjp has no forward mode to check.
            check_grads(claimed, (jnp.asarray(problem.x),), order=1, modes=["rev"])
        except AssertionError:
            return "fail"
    return "pass"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    checkers = {"gradcheck": ours}
    if not options.no_peers:
        checkers["torch.autograd.gradcheck"] = partial(pytorch, fast=False)
        checkers["the same, fast_mode"] = partial(pytorch, fast=True)
        checkers["jax.test_util.check_grads"] = jax_check_grads

    posed = list(problems(options.seed))
    right = sum(problem.right for problem in posed)
    print(
        f"{right} right and {len(posed) - right} wrong gradients, {sum(p.hard for p in posed)} of them hard\n"
    )
    print("| Checker | False alarms | of them in float64 | Misses | Inconclusive |\n|---|--:|--:|--:|--:|")
    mistakes = []
    for name, check in checkers.items():
        counts = Counter()
        for problem in posed:
            status = check(problem, options.seed)
            if status != ("pass" if problem.right else "fail"):
                kind = "doubt" if status == "inconclusive" else "alarm" if problem.right else "miss"
                counts[kind] += 1
                counts["wide"] += kind == "alarm" and problem.x.dtype == np.float64
                if check is ours:
                    mistakes.append((problem.name, status))
        print(f"| {name} | {counts['alarm']} | {counts['wide']} | {counts['miss']} | {counts['doubt']} |")
    for name, status in mistakes:
        print(f"gradcheck: {name}: {status}")
    return int(any(status != "inconclusive" for _, status in mistakes))


if __name__ == "__main__":
    raise SystemExit(main())
