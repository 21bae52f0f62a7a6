"""The judge on 16-bit kernels in Pallas's or Triton's interpreter, each held against a plain reference.

Usage: python scripts/kernel_benchmark.py pallas|triton [--only KERNEL...] [--dtype DTYPE...] [--seeds N]

The exit status is 1 unless every right kernel passes and every faulty one fails.
"""

import argparse
from collections import Counter
from importlib import import_module
from itertools import product

from kernels import FAULTS, inputs

from gradcheck import gradcheck


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("language", choices=["pallas", "triton"])
    parser.add_argument("--only", nargs="+", metavar="KERNEL")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    source, wrong = import_module(f"kernels.in_{options.language}"), 0
    print(f"| Kernel | Dtype | {' | '.join(fault or 'right' for fault in FAULTS)} |")
    print("|---" * (2 + len(FAULTS)) + "|")
    for name, dtype in product(options.only or source.KERNELS, options.dtype):
        kernel, cells, notes = source.KERNELS[name], [], []
        for fault in FAULTS:
            function, statuses = kernel.make(fault), Counter()
            for seed in range(options.seeds):
                arguments = tuple(source.array(values, dtype) for values in inputs(name, seed))
                result = gradcheck(
                    function, arguments, reference=kernel.reference, seed=seed, raise_exception=False
                )
                statuses[result.status] += 1
                if result.status != ("fail" if fault else "pass"):
                    notes.append(f"{fault or 'right'}, seed {seed}: {result}")
            cells.append(", ".join(f"{count} {status}" for status, count in statuses.items()))
        print(f"| {name} | {dtype} | {' | '.join(cells)} |", *notes, sep="\n", flush=True)
        wrong += len(notes)
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
