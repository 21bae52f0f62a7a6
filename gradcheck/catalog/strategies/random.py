"""Dropout."""

from gradcheck.catalog.strategies.draft import Draft, recipe


@recipe("Dropout")
def dropout(d: Draft) -> None:
    x, ratio = d.floats(d.shape()), d.maybe(0.25, 0.0, 0.75)
    if d.opset < 12:
        d.node(x, ratio=ratio)
        return
    training = d.maybe(True, False)
    inputs = [
        "" if value is None else d.setting(value, kind)
        for value, kind in ((ratio, "float32"), (training, "bool"))
    ]
    d.multi(d.op, [True, d.flag()], x, *inputs, seed=d.maybe(1))
