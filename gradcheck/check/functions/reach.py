"""Which outputs of a function its variables reach, and so which types each gradient flows through."""

from collections.abc import Collection, Mapping

import numpy as np

from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import real_parts
from gradcheck.check.subject import Arrays
from gradcheck.numeric import FLOAT64, LOCAL_STEP, Precision, nudged, precision_of

Precisions = Mapping[str, Precision]


def precisions_of(flat: FlatFunction, outputs: Arrays) -> tuple[Precisions, Precisions]:
    """Those of the gradients and those of the outputs, by real part. A type loosens only what it reaches."""
    inputs = {name: flat.arrays[name] for name in flat.variables}
    gradients, results = (
        {name: precision_of(x.real.dtype) for name, x in side.items()} for side in (inputs, outputs)
    )
    is_mixed = len({*gradients.values(), *results.values()}) > 1
    program = flat.watched[1]
    if is_mixed and not (program and program.is_whole):
        reached = {name: moving(flat, [name]) & results.keys() for name in inputs}
        for name, ends in reached.items():
            results |= {y: max(results[y], gradients[name]) for y in ends}
        gradients = {
            name: max([own, *map(results.__getitem__, reached[name])]) for name, own in gradients.items()
        }
    if program:
        met = program.survey.variables
        if met != program.survey.gradients and not (flat.vjp or flat.jvp) and program.is_whole:
            met = program.survey.gradients
        gradients = {name: max(own, met[name]) for name, own in gradients.items()}
        results = {name: max(own, program.survey.outputs.get(name, FLOAT64)) for name, own in results.items()}
    return _by_part(gradients, inputs), _by_part(results, outputs)


def moving(flat: FlatFunction, variables: Collection[str]) -> set[str]:
    """The outputs that other values of some variables change. If the function refuses those, all of them."""
    rng, read, outputs = np.random.default_rng(0), flat.library.to_array, flat.watched[0]
    found = set()
    try:
        # A long step may drown in an output's rounding, and NaN may be dropped by a comparison.
        for change in (
            lambda x: nudged(x + (x == 0) * x.dtype.type(LOCAL_STEP), rng),
            lambda x: np.full_like(x, np.nan),
        ):
            again = flat.run(
                flat.fresh(flat.arrays | {name: change(flat.arrays[name]) for name in variables})
            )
            found |= {name for name, y in outputs.items() if read(y).tobytes() != read(again[name]).tobytes()}
    except Exception:
        return found or set(outputs)
    return found


def _by_part(precisions: Precisions, arrays: Arrays) -> Precisions:
    return {part: precisions[name] for name, x in arrays.items() for part in real_parts({name: x})}
