"""The file that `gradcheck init --table` writes."""

import keyword
from collections.abc import Iterator

import onnx

from gradcheck.backends.signatures import is_number, is_setting, schema_of
from gradcheck.catalog import bundled_cases
from gradcheck.protos import allowed_types, default_attributes

_STARTED = ("Reshape", "Sin", "Transpose")
_TEMPLATE = '''\
"""An engine's operators, for gradcheck. Run it with: gradcheck run --backend {module}:backend"""

import numpy as np

from gradcheck import OperatorTable


# 1. A toy engine, so that this file runs as it is. Import yours in its place.
class Toy:
    def __init__(self, values, source=None, pull=None):
        self.values, self.source, self.pull = np.asarray(values), source, pull

    def sin(self):
        return Toy(np.sin(self.values), self, lambda g: g * np.cos(self.values))

    def transpose(self, perm):
        return Toy(self.values.transpose(perm), self, lambda g: g.transpose(np.argsort(perm).tolist()))

    def reshape(self, shape):
        return Toy(self.values.reshape(shape), self, lambda g: g.reshape(self.values.shape))


# 2. How your engine differentiates. f(*inputs) returns a list, and there is a cotangent for each item.
def vjp(f, inputs, cotangents):
    outputs = f(*inputs)
    gradients = {{x: np.zeros_like(x.values) for x in inputs}}
    for y, cotangent in zip(outputs, cotangents):
        g = cotangent.values
        while y.source:
            y, g = y.source, y.pull(g)
        if y in gradients:
            gradients[y] += g
    return outputs, [Toy(gradients[x]) for x in inputs]


# 3. A row for each operator that your engine has: its inputs by position, and its attributes by keyword.
# Delete the attributes that a row does not handle. A case that changes one of those is then unsupported.
ROWS = {{
    "Sin": Toy.sin,
    "Transpose": lambda data, *, perm: data.transpose(perm),
    "Reshape": lambda data, shape: data.reshape([n or data.values.shape[i] for i, n in enumerate(shape)]),
{rows}
}}

backend = OperatorTable(
    ROWS,
    array=Toy,  # a NumPy array as the engine's
    to_numpy=lambda tensor: tensor.values,  # the way back, unless numpy.asarray does it
    vjp=vjp,  # and jvp=, if it has forward mode
    dtypes=["float32"],
    nests=False,  # delete this line if vjp works inside a function that is differentiated
)
'''


def starting_table(module: str) -> str:
    """Python source that runs, with a commented row for each other operator that has cases."""
    schemas = filter(None, map(schema_of, sorted({case.op for case in bundled_cases()} - set(_STARTED))))
    return _TEMPLATE.format(module=module, rows="\n".join(map(_commented, filter(_fits_a_row, schemas))))


def _fits_a_row(schema: onnx.defs.OpSchema) -> bool:
    """It takes and gives tensors, some of its results are floats, and no newer operator stands in for it."""
    types = [allowed_types(schema, formal) for formal in (*schema.inputs, *schema.outputs)]
    has_graphs = any(attribute.type == attribute.type.GRAPH for attribute in schema.attributes.values())
    has_tensors = all(any(name.startswith("tensor") for name in names) for names in types)
    gives_floats = any("tensor(float)" in names for names in types[len(schema.inputs) :])
    return has_tensors and gives_floats and not (has_graphs or schema.deprecated or schema.domain)


def _commented(schema: onnx.defs.OpSchema) -> str:
    settings = [
        f"{formal.name} is a {'number' if is_number(schema.name, position) else 'list'}"
        for position, formal in enumerate(schema.inputs)
        if is_setting(schema.name, position)
    ]
    row = f'    # "{schema.name}": lambda {", ".join(_parameters(schema))}: ...,'
    return f"{row}  # {', '.join(settings)}" if settings else row


def _parameters(schema: onnx.defs.OpSchema) -> Iterator[str]:
    options = onnx.defs.OpSchema.FormalParameterOption
    for formal in schema.inputs:
        name = formal.name.lower()
        if keyword.iskeyword(name):
            name += "_"
        yield {options.Variadic: f"*{name}", options.Optional: f"{name}=None"}.get(formal.option, name)
    if schema.attributes and schema.inputs[-1].option != options.Variadic:
        yield "*"
    defaults = default_attributes(schema.name, schema.since_version)
    for name in sorted(schema.attributes):
        default = defaults.get(name)
        shown = f"{default:g}" if isinstance(default, float) else repr(default).replace("'", '"')
        yield name if default is None else f"{name}={shown}"
