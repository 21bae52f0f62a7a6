"""Telling parameters from other tensors by their names and use, in a file that does not declare them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from gradcheck.graph import all_graphs, is_float, required_inputs
from gradcheck.oracle import operators_that
from gradcheck.protos import all_nodes, canonical_domain, producers_of
from gradcheck.training.constants import stored_tensors
from gradcheck.training.copies import Array, is_uniform
from gradcheck.training.origins import INVENTED, Parameters, module_of
from gradcheck.training.tables import constant_tables

# How the names of parameters end, in PyTorch's own modules and in common transformers.
_PARAMETER = re.compile(
    r"(^|[./])((\w+_proj_)?(weight|bias)(_orig|_[gkv]|_[ih][hr](_l\d+)?(_reverse)?)?|original\d?|(gamma|beta)_?\d?"
    r"|pos|wpe|cls|\w*(pos|position|positional)_?emb\w*|\w*_token|class_embedding|\w*bias_table)$"
)
# In files from elsewhere, these are customary as well.
_SHORT_NAME = re.compile(r"(^|[./_])([wb]\d*|weights?|bias|kernel)($|[.:/_ ])", re.IGNORECASE)
_BUFFER = re.compile(
    r"(^|[._])(?<!log_)(mean|std|stdev|stddev|var|variance|mask|eps|freqs?|running|buffer)(_\w+|\d+)?$"
    r"|(weight_u|\._[uv])$"  # The vectors of a spectral norm.
)
# The names that exporters and optimisers give to a literal.
_LITERAL = re.compile(r".*Constant(_\d+)?_output_\d.*|ortshared_\w+|scalar_tensor\w*|val_\d+|_v_\d+")
_FOREIGN_LITERAL = re.compile(r"(^|[^a-z])const(ant)?($|[^a-z])", re.IGNORECASE)

_LAYERS = operators_that("contract")
_RECURRENT = operators_that("recur")
_RECURRENT_WEIGHTS = (1, 2, 3, 7)
_CONVERSIONS = operators_that("convert")
_MOVES = operators_that("reshape", "move", "convert") | {"Split", "Dropout"}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# The two constants of GELU's approximation by tanh, and that of its approximation by a sigmoid.
_GELU = (0.044715, math.sqrt(2 / math.pi), 1.702)
# No trained scalar is this small or large by chance: it is an epsilon, or a mask's penalty.
_EPSILON, _PENALTY = 1e-3, 1e4
# Training leaves no weight at exactly 0, so this share of zeros shows a mask.
_PRUNED = 0.05


def guess_parameters(
    model: ModelProto, found: Parameters, skipped: Collection[str], *, all_in_nodes: bool
) -> None:
    """Add to `found` the verdict on each float tensor that is not `skipped`.

    `all_in_nodes` tells that the file itself has no float initializer.
    """
    judge = _Judge(model, all_in_nodes)
    tensors = {name: tensor for name, tensor in judge.tensors.items() if name not in skipped}
    names = tensors.keys() - constant_tables(model.graph, tensors)
    for name in filter(names.__contains__, tensors):
        taken, doubt = judge.scalar(name) if judge.is_scalar(name) else judge.array(name)
        if taken:
            found.taken.add(name)
        if doubt := doubt or (judge.doubt_about_sharing(name) if taken else ""):
            found.guesses.setdefault(name, doubt)


class _Judge:
    """A verdict is whether to train a tensor, and the reason for doubt if there is any."""

    def __init__(self, model: ModelProto, all_in_nodes: bool) -> None:
        graphs = list(all_graphs(model.graph))
        self.tensors = {
            name: x for graph in graphs for name, x in stored_tensors(graph) if is_float(x.data_type)
        }
        self._initializers = {
            tensor.name for graph in graphs for tensor in graph.initializer if not all_in_nodes
        }
        self._from_torch = model.producer_name == "pytorch"
        self._inputs = set(required_inputs(model))
        self._producers = producers_of(all_nodes(model.graph))
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(model.graph):
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))

    def is_scalar(self, name: str) -> bool:
        """Some exporters write their literals with rank 1."""
        dims = self.tensors[name].dims
        maybe_literal = name not in self._initializers or self._is_literal(name)
        return not dims or bool(math.prod(dims) == 1 and maybe_literal and not self._has_role(name))

    def scalar(self, name: str) -> tuple[bool, str]:
        is_stored = name in self._initializers and not self._is_literal(name)
        if not (is_stored or self._is_named_as_parameter(name)):
            return False, ""
        uses = list(self._uses(name))
        if all(node.op_type in _CONVERSIONS or node.domain for node, _ in uses):
            return False, ""
        # TorchScript stores only parameters and buffers under a path, and writes literals as nodes.
        if self._from_torch and is_stored and not INVENTED.fullmatch(name):
            return not _BUFFER.search(name), "it may be a parameter or a buffer"
        if self._is_part_of_formula(name, uses) and not self._is_named_as_parameter(name):
            return False, ""
        return False, "a single number may be a parameter or a constant"

    def _is_part_of_formula(self, name: str, uses: list[tuple[NodeProto, int]]) -> bool:
        """Whether this is an exponent, an epsilon, or a constant of attention or of an activation."""
        size = abs(float(self._value(name).item()))
        if (
            not any(node.op_type in _ARITHMETIC for node, _ in uses)
            or size >= _PENALTY
            or 0 < size <= _EPSILON
        ):
            return True
        if size == 0.5 or np.isclose(size, _GELU, rtol=1e-3).any():
            return True
        # Attention scales by a square or fourth root of the size of a head, and GELU by that of 2.
        root = max(size, 1 / size) if size else 0
        is_root = any(abs(root**power - round(root**power)) < 1e-5 * root**power for power in (2, 4))
        is_factor = any(node.op_type in ("Mul", "Div") for node, _ in uses)
        if size.is_integer() and is_factor:
            return all(self._leads_to_activation(node.output[0], 3) for node, _ in uses)
        return is_root or size.is_integer()

    def _leads_to_activation(self, name: str, steps: int) -> bool:
        """A Softmax that ends the model is none: the factor before it may be a temperature."""
        return steps > 0 and any(
            (node.op_type in ("Softmax", "Erf", "Tanh") and any(self._uses(node.output[0])))
            or self._leads_to_activation(node.output[0], steps - 1)
            for node, _ in self._uses(name)
        )

    def array(self, name: str) -> tuple[bool, str]:
        is_literal = self._is_literal(name) and not name.startswith("val_")
        is_stray = name not in self._initializers and bool(self._initializers)
        if self._from_torch and self._initializers and is_literal:
            return False, ""
        if self._is_named_as_parameter(name):
            return True, ""
        uses, has_role = list(self._uses(name)), self._has_role(name)
        if is_stray and (has_role or not is_uniform(self._value(name))):
            return has_role and not self._from_torch, "it is in a Constant node, unlike the other weights"
        if name not in self._initializers and not has_role and is_uniform(self._value(name)):
            return False, ""
        if self._from_torch and INVENTED.fullmatch(name) and has_role:
            return True, self._doubt_about_folded(name, uses)
        has_path = self._from_torch and not is_literal and not INVENTED.fullmatch(name)
        if has_role and not has_path:
            return True, ""
        if _BUFFER.search(name):
            return False, "it has the name of a buffer"
        if any(self._is_norm_weight(*use) for use in uses):
            return True, ""
        if uses and all(self._normalises_input(*use) for use in uses):
            return False, "it seems to normalise an input"
        x = self._value(name)
        if not is_uniform(x) and np.isin(x, (0, 1)).all() and all(node.op_type == "Mul" for node, _ in uses):
            return False, "it looks like a mask"
        return True, "it may be a parameter or a buffer"

    def doubt_about_sharing(self, name: str) -> str:
        """Optimisers merge the equal scales and biases of new layers, and leave no mark."""
        nodes = list({node.output[0]: node for node, _ in self._readers[name]}.values())
        if len(nodes) < 2 or len(self.tensors[name].dims) != 1 or not self._has_role(name):
            return ""
        # TorchScript's names show a module that is called again.
        modules = {re.sub(r"_\d+\b", "", module_of(node)) for node in nodes}
        is_one_module = len(modules) == 1 and all(node.name.startswith("/") for node in nodes)
        if (is_one_module and name in self._initializers) or not is_uniform(self._value(name)):
            return ""
        return "as one for several layers, whose equal parameters may have been merged"

    def _doubt_about_folded(self, name: str, uses: list[tuple[NodeProto, int]]) -> str:
        """TorchScript renames a Linear's matrix for MatMul, and both tensors of a Conv with a norm."""
        x = self._value(name)
        for node in (node for node, _ in uses if name.startswith(f"onnx::{node.op_type}_")):
            absorbed = len(node.input) == 3 and all(map(INVENTED.fullmatch, node.input[1:]))
            is_pruned = node.op_type == "MatMul" and _PRUNED < np.mean(x == 0) < 1
            if is_pruned or node.op_type == "Gemm" or (node.op_type.startswith("Conv") and not absorbed):
                return (
                    "it was folded from other tensors; an export with do_constant_folding=False keeps those"
                )
        return ""

    def _value(self, name: str) -> Array:
        return numpy_helper.to_array(self.tensors[name])

    def _is_literal(self, name: str) -> bool:
        return bool(_LITERAL.fullmatch(name) or (not self._from_torch and _FOREIGN_LITERAL.search(name)))

    def _is_named_as_parameter(self, name: str) -> bool:
        return bool(_PARAMETER.search(name) or (not self._from_torch and _SHORT_NAME.search(name)))

    def _uses(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that read a value, or a rearrangement of it, each with the position."""
        for node, index in self._readers[name]:
            if node.op_type in _MOVES and not index:
                yield from (use for output in node.output if output for use in self._uses(output))
            elif node.op_type != "Shape":
                yield node, index

    def _has_role(self, name: str) -> bool:
        """Whether a layer reads it as it would a weight, a bias or a table of embeddings."""
        for node, index in self._uses(name):
            op = node.op_type
            if op in _RECURRENT:
                is_weight = index in _RECURRENT_WEIGHTS
            elif op == "Add":
                layer = self._source(node.input[1 - index], ("Add", "Concat"))
                is_weight = any(map(self._is_layer, layer))
            else:
                is_weight = op in (*_LAYERS, "DequantizeLinear") or bool(canonical_domain(node.domain))
                is_weight |= op == "Gather" and not index
            if is_weight or self._is_norm_weight(node, index):
                return True
        return False

    def _is_layer(self, node: NodeProto) -> bool:
        """A product of two computed values, such as attention's, has no bias."""
        is_stored = any(self._root(name, _MOVES) in self.tensors for name in node.input)
        return is_stored and node.op_type in (*_LAYERS, "Gather")

    def _is_norm_weight(self, node: NodeProto, index: int) -> bool:
        """Whether this is a PRelu's slope, or the scale or shift of a normalisation, perhaps written out."""
        if node.op_type == "PRelu" or node.op_type.endswith("Normalization"):
            # Exporters write GroupNorm as an InstanceNormalization of a reshaped input by ones and zeros.
            return index > 0 and not self._is_group_norm(node)
        if node.op_type not in ("Mul", "Add"):
            return False
        sources = self._source(node.input[1 - index], ("Mul", "Div", "Reciprocal"))
        return any(
            source.op_type in ("Sqrt", "Pow", "ReduceL2") or self._is_group_norm(source) for source in sources
        )

    def _is_group_norm(self, node: NodeProto) -> bool:
        before = self._producers.get(node.input[0]) if node.op_type == "InstanceNormalization" else None
        return before is not None and before.op_type == "Reshape" and not _PARAMETER.search(node.input[1])

    def _normalises_input(self, node: NodeProto, index: int) -> bool:
        root = self._root(node.input[0], (*_MOVES, *_ARITHMETIC))
        return node.op_type in ("Sub", "Div") and index == 1 and root in self._inputs

    def _root(self, name: str, through: Collection[str]) -> str:
        """The value before any operators of these types, following their first inputs."""
        while (node := self._producers.get(name)) and node.op_type in through:
            name = node.input[0]
        return name

    def _source(self, name: str, through: Collection[str], steps: int = 3) -> Iterator[NodeProto]:
        """The nodes that a value comes from, behind any moves and a few operators of some types."""
        node = self._producers.get(self._root(name, _MOVES))
        if node and node.op_type in through and steps:
            yield from (
                source for operand in node.input for source in self._source(operand, through, steps - 1)
            )
        elif node:
            yield node
