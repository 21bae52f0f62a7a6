"""The conditions that both the reduction and the grouping speak of."""

from gradcheck.suite.records import Condition

PLAIN_DTYPE = "float32"

IN_DTYPE = "{}"
LONG_AXIS = "an axis longer than {}"
MANY_ELEMENTS = "more than {} elements"
SIZES = (LONG_AXIS, MANY_ELEMENTS)

FED = Condition("fed weights")
POSES = {
    "symbolic": Condition("symbolic shapes"),
    "weights": Condition("stored weights"),
    "only": Condition("only some gradients asked for"),
}
WIRINGS = {
    "derived-shared": Condition("an input that other nodes read too"),
    "derived-summed": Condition("an output that is summed"),
    "derived-transposed": Condition("an input that comes through Transpose"),
    "derived-twice": Condition("one value returned twice"),
}
"""By the name of the case."""
SECOND_RUNS = {
    "values": Condition("a second run on other values"),
    "sizes": Condition("a second run on other sizes"),
}
