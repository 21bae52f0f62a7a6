"""Whether the bundled suite gives the same verdicts for every seed, on `precise` and on onnxruntime.

Usage: python scripts/seed_stability.py [--seeds N] [--first N] [--jobs N] [--op OP]...

It gives what `gradcheck run --seed S` gives, but shares the oracle between the two backends, and each
prepared gradient graph between the seeds.
"""

import argparse
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import open_backend
from gradcheck.suite import Config, Selection, check_for

BACKENDS = ("precise", "onnxruntime")


class Reusing:
    """An engine in lowered mode that differentiates and prepares each model once."""

    def __init__(self, name: str) -> None:
        self.engine, self.prepared = open_backend(name), {}

    def __getattr__(self, name: str) -> object:
        return getattr(self.engine, name)

    def vjp(self, model, inputs, cotangents, wrt):
        key = model.SerializeToString(), tuple(cotangents), tuple(wrt)
        if key not in self.prepared:
            graph = gradient_graph(model, wrt, list(cotangents))
            self.prepared[key] = graph, self.engine.prepare(graph.model)
        graph, session = self.prepared[key]
        results = session.run(inputs | {graph.cotangents[y]: value for y, value in cotangents.items()})
        return results, {x: results[name] for x, name in graph.gradients.items()}


@cache
def tasks(ops: tuple[str, ...]) -> list:
    return Selection(Config(backend="precise", ops=ops)).plan("lowered")[0]


def verdicts(index: int, ops: tuple[str, ...], seeds: range) -> dict[tuple[str, str], list]:
    """The (status, reason) of one case and dtype under each seed, by backend and id."""
    task, found = tasks(ops)[index], defaultdict(list)
    engines = {name: Reusing(name) for name in BACKENDS}
    for seed in seeds:
        check = check_for(task.case, task.dtype, seed)
        for name, engine in engines.items():
            for pose, case_id in zip(task.poses, task.ids, strict=True):
                result = check.examine(pose, engine)
                found[name, case_id].append((result.status, result.reason))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--op", action="append", default=[])
    options = parser.parse_args()
    seeds, ops = range(options.first, options.first + options.seeds), tuple(options.op)
    counts, unstable = {name: Counter() for name in BACKENDS}, 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for found in pool.map(partial(verdicts, ops=ops, seeds=seeds), range(len(tasks(ops))), chunksize=8):
            for (name, case_id), results in found.items():
                counts[name][results[0][0]] += 1
                ((usual, _),) = Counter(results).most_common(1)
                if odd := {
                    seed: result for seed, result in zip(seeds, results, strict=True) if result != usual
                }:
                    print(f"{name} {case_id}: mostly {usual}, but by seed {odd}", flush=True)
                    unstable += 1
    for name, count in counts.items():
        print(f"{name}: {count.total():,} ids, {dict(count)}")
    print(f"{unstable} verdicts depend on the seed, over {len(seeds)} seeds")
    return int(unstable > 0)


if __name__ == "__main__":
    raise SystemExit(main())
