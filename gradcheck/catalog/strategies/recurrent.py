"""RNN, GRU and LSTM."""

from typing import Any

from gradcheck.catalog.strategies.draft import Draft, recipe

# Gates, and activations for each direction.
_SIZES = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
# How many of alpha and beta each activation takes.
_PARAMETERS = {
    **dict.fromkeys(("Tanh", "Sigmoid", "Relu", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), 1),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), 2),
}


@recipe(*_SIZES)
def recurrent(d: Draft) -> None:
    (gates, functions), lstm = _SIZES[d.op], d.op == "LSTM"
    steps, batch, width, hidden = d.integer(1, 3), d.integer(1, 2), d.integer(1, 2), d.integer(1, 2)
    direction = d.maybe("reverse", "bidirectional")
    ways, layout = 2 if direction == "bidirectional" else 1, d.maybe(1) if d.has("layout") else None
    state = [batch, ways, hidden] if layout else [ways, batch, hidden]
    inputs = [
        d.floats([batch, steps, width] if layout else [steps, batch, width], large=3),
        d.floats([ways, gates * hidden, width], "unit", large=1),
        d.floats([ways, gates * hidden, hidden], "unit", large=1),
        d.optional([ways, 2 * gates * hidden], "unit", large=1),
        d.data([d.integer(1, steps) for _ in range(batch)], [batch], "int32") if d.rarely(3) else "",
        d.optional(state, large=1),
    ]
    if lstm:
        inputs += [d.optional(state, large=1), d.optional([ways, 3 * hidden], "unit", large=1)]
    settings: dict[str, Any] = {"hidden_size": hidden, "direction": direction, "layout": layout}
    settings |= {"linear_before_reset": d.maybe(1), "input_forget": d.maybe(1)}
    if not lstm and d.rarely():  # Whether it bounds an LSTM's cell is not said.
        settings["clip"] = d.pick(0.5, 1.5)
    if d.rarely(3):
        names = settings["activations"] = [d.pick(*_PARAMETERS) for _ in range(ways * functions)]
        for position, key in enumerate(("activation_alpha", "activation_beta")):
            settings[key] = [d.pick(0.5, 0.25) for name in names if _PARAMETERS[name] > position] or None
    wanted = [d.flag() for _ in range(2 + lstm)]
    d.multi(d.op, wanted if any(wanted) else [True], *inputs, **settings)
