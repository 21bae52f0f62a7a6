"""Whether a function, its reference and its derivative rule all compute the same outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gradcheck.check.calls import are_equal
from gradcheck.check.evidence import Evidence
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import real_parts
from gradcheck.check.functions.reference import RANDOM, at_point
from gradcheck.check.subject import Arrays
from gradcheck.numeric import Accepted, Discrepancy, Function, Precision, compare_output

_ANOTHER_FUNCTION = Evidence(
    invalid="the reference gives the function's outputs at the point, but not beside it\n"
    "it must compute them from its arguments, and from a module's own parameters"
)


@dataclass
class Agreement:
    """`measured` is what differences are taken on, and `outputs` are the function's own."""

    flat: FlatFunction
    measured: Function
    outputs: Arrays
    precisions: Mapping[str, Precision]
    accepted: Accepted

    def of(self, outputs: Arrays, against: Literal["reference", "function"]) -> Evidence | None:
        """The evidence against some real outputs, if there is any."""
        wrong = self._differing(self.measured, outputs)
        return Evidence(outputs=wrong, outputs_against=against, arguments=["rtol"]) if wrong else None

    @cached_property
    def of_the_function(self) -> Evidence | None:
        """The evidence that it is not its reference. Two functions may meet at one point, so it takes two."""
        if evidence := self.of(real_parts(self.outputs), "reference"):
            return evidence if are_equal(self._outputs_at(self.flat.arrays), self.outputs) else RANDOM
        arrays = self.flat.elsewhere()
        try:
            outputs = real_parts(self._outputs_at(arrays))
        except Exception:  # That point lies outside its domain.
            return None
        return (
            _ANOTHER_FUNCTION
            if self._differing(at_point(self.measured, self.flat, arrays), outputs)
            else None
        )

    def _outputs_at(self, arrays: Arrays) -> Arrays:
        results = self.flat.run(self.flat.fresh(arrays))
        return {name: self.flat.library.to_array(results[name]) for name in self.outputs}

    def _differing(self, function: Function, outputs: Arrays) -> tuple[Discrepancy, ...]:
        found = []
        for name, y in outputs.items():
            terms = function.widest // max(1, y.size)
            found.append(
                compare_output(function, name, y, self.precisions[name], terms, accepted=self.accepted)
            )
        return tuple(filter(None, found))
