"""Dropout, which is linear once its mask is drawn."""

from gradcheck.graph import BOOL, Type
from gradcheck.rules import Builder, Gradients, Op, Value, rule

# What the schema prescribes when the ratio is omitted.
DEFAULT_RATIO = 0.5


@rule("Dropout", inputs=(0,))
def dropout(b: Builder, op: Op) -> Gradients:
    """In training dX = dY / (1 - ratio) where the forward pass kept the element, and 0 elsewhere.

    The mask is the forward node's own, and is added to its outputs if it was omitted. In inference dX = dY.
    """
    x, ratio, training = op.inputs[0], op.input(1), op.input(2)
    if training is None:
        return op.cotangent
    mask = op.require_output(1)
    mask.known = Type(BOOL, x.shape)
    return b.cast(kept(b, b.widen(op.cotangent), mask, ratio, training), x)


def kept(b: Builder, x: Value, mask: Value, ratio: Value | None, training: Value | None) -> Value:
    """Dropout of `x` with a mask that has been drawn."""
    ratio = b.constant(DEFAULT_RATIO, x) if ratio is None else b.cast(ratio, x)
    return b.Where(mask, x / (1 - b.Where(training, ratio, 0)), 0)
