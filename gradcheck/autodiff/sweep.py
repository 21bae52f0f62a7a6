"""The reverse sweep: find the nodes between variables and outputs, apply their rules, and accumulate."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from gradcheck.autodiff.functions import through_function_body
from gradcheck.errors import InputError, MissingRuleError
from gradcheck.graph import MALFORMED, Node, Value
from gradcheck.rules import Builder, Op, Rule, Update, find_rule


def _is_empty(value: Value | None) -> bool:
    """Nothing flows through such a tensor, and many engines stumble over one."""
    return value is not None and not value.type.containers and 0 in (value.shape or ())


class Sweep(Builder):
    """The builder that rules are given."""

    def __init__(self, opsets: Mapping[str, int], taken: Iterable[str] = ()) -> None:
        super().__init__(opsets, taken)
        self._missing: dict[str, str] = {}
        self._depth = 0
        self.refusals: Mapping[tuple[str, str], str] = {}
        """By domain and name: why an operator was not replaced by its definition."""

    def rule_for(self, node: Node) -> Rule:
        """How a node is differentiated."""
        return find_rule(node.op_type, self.opsets[node.domain], node.domain)

    def carriers(self, node: Node) -> list[Value | None]:
        """The node's operands, with None for those through which no gradient flows."""
        carrying = self.rule_for(node).inputs
        if carrying is None:
            return node.operands
        return [value if index in carrying else None for index, value in enumerate(node.operands)]

    def varying(
        self, nodes: Iterable[Node], wrt: Iterable[Value], frozen: Collection[Value] = ()
    ) -> set[Value]:
        """The values that depend differentiably on `wrt`. Those in `frozen` count as constants."""
        found = set(wrt)
        for node in nodes:
            if not found.isdisjoint(self.carriers(node)):
                found.update([y for y in node.outputs if y is not None and y.is_float and y not in frozen])
        return found

    def reaching(self, nodes: Sequence[Node], of: Iterable[Value]) -> set[Value]:
        """The values on which `of` depend differentiably."""
        found = set(of)
        for node in reversed(nodes):
            if not found.isdisjoint(node.outputs):
                found.update([x for x in self.carriers(node) if x is not None and x.is_float])
        return found

    def backward(
        self,
        nodes: Sequence[Node],
        seeds: Sequence[tuple[Value, Value | None]],
        wrt: Sequence[Value],
        independent: Collection[Value] = (),
    ) -> list[Value | None]:
        """The gradients for `wrt` through `nodes`, from pairs of a value and its cotangent.

        No gradient passes from an `independent` value on to what it was computed from.
        """
        varying = self.varying(nodes, wrt, independent)
        totals: dict[Value | None, Value] = {}
        updates: dict[Value | None, list[Update]] = {}

        def total(x: Value | None) -> Value | None:
            """Updates wait until all else has been added, so that none needs zeros of its own."""
            for update in updates.pop(x, ()):
                assert x is not None
                totals[x] = update.add(totals[x] if x in totals else self.zeros_like(x))
                totals[x].known = x.type
            return totals.get(x)

        for y, cotangent in seeds:
            if cotangent is not None and y in varying:
                self._accumulate(totals, y, cotangent)
        self._depth += 1
        try:
            for node in reversed(nodes):
                cotangents = [None if y in independent or _is_empty(y) else total(y) for y in node.outputs]
                if cotangents.count(None) == len(cotangents):
                    continue
                carriers = self.carriers(node)
                wanted = [x in varying and not _is_empty(x) for x in carriers]
                if any(wanted):
                    gradients = self._apply(node, cotangents, wanted)
                    if isinstance(gradients, Update):
                        updates.setdefault(carriers[0], []).append(gradients)
                        continue
                    for x, gradient, want in zip(carriers, gradients, wanted, strict=False):
                        if want and x is not None and gradient is not None:
                            self._accumulate(totals, x, gradient)
        finally:
            self._depth -= 1
        if self._missing and not self._depth:
            listed = ", ".join(f"{name} ({why})" for name, why in sorted(self._missing.items()))
            raise MissingRuleError(f"the gradient has to pass through operators without a rule: {listed}")
        return [total(x) for x in wrt]

    def _accumulate(self, totals: dict[Value | None, Value], x: Value, gradient: Value) -> None:
        earlier = totals.get(x)
        totals[x] = total = gradient if earlier is None else self.add(earlier, gradient)
        if x.shape is not None or total.known is None:
            total.known = x.type if x.type.dtype is not None else total.type

    def _apply(
        self, node: Node, cotangents: list[Value | None], wanted: list[bool]
    ) -> Sequence[Value | None] | Update:
        found = self.rule_for(node)
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        if found.kind == "missing":
            self._missing[name] = self.refusals.get((node.domain, node.op_type), found.text)
            return node.operands  # Stand-ins, so that the sweep goes on and finds the other missing rules.
        function = through_function_body if found.kind == "body" else found.function
        if function is None:
            return ()
        for y, cotangent in zip(node.outputs, cotangents, strict=True):
            if y is not None and cotangent is not None and y.shape is not None:
                # One value may be the cotangent of several, whose sizes differ in name.
                cotangent.known = y.type
        try:
            gradients = function(self, Op(self, node, cotangents, wanted))
        except InputError as error:
            output = next((y for y in node.outputs if y is not None and y.name), None)
            if output is None or str(error).startswith("cannot differentiate"):
                raise
            raise type(error)(f"cannot differentiate the {name} that computes {output}: {error}") from None
        except MALFORMED as error:
            if node.domain:
                raise  # The author of a user's rule wants its traceback.
            raise InputError(
                f"cannot differentiate the {name} that computes {node.outputs[0]}: "
                f"its rule raised {error!r}; check that the node's attributes fit its inputs"
            ) from error
        if isinstance(gradients, Update):
            return gradients
        if isinstance(gradients, Value):
            return (gradients,)
        if gradients is None:
            return ()
        if not isinstance(gradients, Sequence) or not all(
            g is None or isinstance(g, Value) for g in gradients
        ):
            raise InputError(f"the rule for {name} must return a builder value or None for each input")
        return gradients
