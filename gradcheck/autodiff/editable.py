"""A model opened for differentiation."""

from collections.abc import Iterable, Sequence

from onnx import ModelProto

from gradcheck.autodiff import straight
from gradcheck.autodiff.sweep import Sweep
from gradcheck.errors import InputError
from gradcheck.graph import ModelSource, OpenModel, Value, required_inputs
from gradcheck.phrases import did_you_mean
from gradcheck.protos import claim, scores_behind_maps
from gradcheck.rules import has_rule

Names = str | Iterable[str]
Named = dict[str, Value]


class EditableModel(OpenModel[Sweep]):
    """Its builder can differentiate. The name of a ZipMap's output stands for the scores behind it."""

    def __init__(self, source: ModelSource, straight_through: bool = False) -> None:
        super().__init__(source, Sweep, has_rule)
        self.builder.refusals = self.refusals
        self.values |= {
            name: self.values[scores] for name, scores in scores_behind_maps(self._light.graph).items()
        }
        self._straight_through = straight_through
        if straight_through:
            self.nodes = straight.bypass_rounding(self.builder, self.nodes)

    def find(self, names: Names, role: str) -> Named:
        """The float values with these names. `role` says in a message what they are for."""
        found = {}
        for name in [names] if isinstance(names, str) else names:
            if not isinstance(name, str) or name not in self.values:
                hint = did_you_mean(name, self.values)
                raise InputError(f"{role} names {name!r}, which is not a value of the model.{hint}")
            if not (value := self.values[name]).is_float:
                raise InputError(f"{role} names {name!r}, which holds {value.dtype} and so has no gradient")
            found[name] = value
        return found

    def outputs(self, of: Names | None = None) -> Named:
        """The values in `of`, or else the float outputs."""
        if of is not None:
            return self.find(of, "`of`")
        return {info.name: y for info in self.model.graph.output if (y := self.values[info.name]).is_float}

    def variables(self, wrt: Names | None, of: Named, weights: bool = False) -> Named:
        """The values in `wrt`, or else the float inputs except mere settings. Then, if asked, the weights."""
        if wrt is None:
            settings, inputs = self._settings(of), required_inputs(self.model)
            found = {name: x for name in inputs if (x := self.values[name]).is_float and x not in settings}
        else:
            found = self.find(wrt, "`wrt`")
        if weights:
            reaching = self.builder.reaching(self.nodes, of.values())
            found |= {
                t.name: x for t in self.model.graph.initializer if (x := self.values[t.name]) in reaching
            }
        return found

    def check_question(self, wrt: Named, of: Named) -> None:
        """Refuse a derivative of nothing, by nothing, or by a setting."""
        if not of:
            raise InputError(
                "there is nothing to differentiate: the model has no float output, or `of` is empty"
            )
        if not wrt:
            raise InputError(
                "there is nothing to differentiate with respect to: "
                "name values in `wrt`, or ask for the weights"
            )
        settings = self._settings(of)
        for x in wrt.values():
            if x in settings:
                raise InputError(f"{x} is only a setting of {settings[x]}, which has no gradient for it")

    def new_input(self, wish: str, like: Value) -> Value:
        """A value to be fed, with the type of another."""
        return Value(self.builder, like.type._replace(dtype=like.dtype), claim(wish, self.builder.taken))

    def new_output(self, wish: str, value: Value | None, like: Value) -> Value:
        """A result under a name, with the type of another value. None stands for zeros."""
        b = self.builder
        result = b.named(b.zeros_like(like) if value is None else value, claim(wish, b.taken))
        result.known = like.type
        return result

    def write(self, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> ModelProto:
        if self._straight_through:
            straight.drop_bypasses(self.builder)
        return super().write(inputs, outputs)

    def _settings(self, of: Named) -> dict[Value, str]:
        """The values that affect `of` only through inputs without a gradient, each with what it sets."""
        b = self.builder
        selective = [node for node in self.nodes if b.rule_for(node).inputs and not straight.is_bypass(node)]
        if not selective:
            return {}
        reaching = b.reaching(self.nodes, of.values())
        return {
            x: node.op_type
            for node in selective
            if not reaching.isdisjoint(node.outputs)
            for x in node.inputs
            if x is not None and x not in reaching
        }
