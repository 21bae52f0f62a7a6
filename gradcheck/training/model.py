"""`training_model`: an inference model with a `TrainingInfoProto` that trains it."""

from onnx import ModelProto, helper

from gradcheck.autodiff import STRAIGHT_THROUGH_KEY, EditableModel, Names
from gradcheck.errors import InputError
from gradcheck.graph import TRAINING_IR, ModelSource, all_names, combined, load_model, opsets_of, tensor_type
from gradcheck.protos import TRAINING_DOMAIN, copy_of, make_gradient, upstream
from gradcheck.training import modes
from gradcheck.training.algorithm import Algorithm
from gradcheck.training.constants import make_initializers
from gradcheck.training.losses import add_loss, plan_loss
from gradcheck.training.optimizers import Options, add_optimizer, clip_gradients, plan_optimizer
from gradcheck.training.origins import signature_of
from gradcheck.training.parameters import find_parameters
from gradcheck.training.weights import choose_weights, select

# From this opset on, BatchNormalization has `training_mode`. An older model is upgraded.
_OLDEST_KEPT_OPSET = 14


def training_model(
    model: ModelSource,
    *,
    loss: str = "cross-entropy",
    optimizer: str = "adam",
    learning_rate: float = 1e-3,
    train: Names | None = None,
    freeze: Names = (),
    optimizer_options: Options | None = None,
    output: str | None = None,
    class_axis: int | None = None,
    batch_statistics: bool = False,
    straight_through: bool = False,
    ignore_index: int | None = None,
    max_norm: float | None = None,
    from_logits: bool | None = None,
) -> ModelProto:
    """The model with a loss, a `Gradient` node and an optimizer, as its `training_info`.

    `loss` is "cross-entropy" (on logits, bypassing a final Softmax), "mse", or the name of an output, which
    is summed. The first two read the input "target" and the float output `output`, by default the first.
    `optimizer` is "sgd", "momentum", "adagrad" or "adam", and `optimizer_options` are its ONNX attributes.
    `train` and `freeze` hold names, modules' paths or glob patterns. By default the model's parameters are
    trained, with a `GuessedWeightsWarning` where the file leaves them open. With `batch_statistics`,
    BatchNormalization runs in training mode even if the model has it in inference mode. `straight_through` is
    as for `differentiate`. Cross-entropy leaves out the labels that equal `ignore_index`, and `max_norm`
    bounds the norm of all gradients together. Where the graph does not show it, `class_axis` says where the
    classes are, and `from_logits` whether the output holds logits or probabilities.
    """
    method = plan_optimizer(optimizer, learning_rate, optimizer_options)
    model = load_model(model)
    if model.training_info:
        raise InputError("the model already has training_info; to train it anew, start from Trainer.export()")
    result = (
        EditableModel(model).write()
        if model.functions and not signature_of(model.graph).parameters
        else copy_of(model)
    )
    if straight_through:
        result.metadata_props.add(key=STRAIGHT_THROUGH_KEY, value="1")
    # The upgrade drops an exporter's notes, so the parameters are found before it.
    parameters = find_parameters(result)
    modes.separate_statistics(result.graph, all_names(result.graph))
    selection = select(result, parameters, train, freeze)
    make_initializers(result.graph, {*selection.chosen, *selection.guesses})
    if opsets_of(result).get("", 0) < _OLDEST_KEPT_OPSET or result.functions:
        result = EditableModel(result).write()
    graph = result.graph

    objective = plan_loss(result, loss, output, class_axis, ignore_index, from_logits)
    algorithm = Algorithm(all_names(graph))
    source = objective.source
    if batch_statistics:
        copies, source = modes.in_training_mode(graph, source, algorithm.taken)
        algorithm.graph.node.extend(copies)
    loss_name = add_loss(algorithm, objective, source)
    nodes = [*graph.node, *algorithm.graph.node]
    needed = upstream(nodes, [loss_name])
    updates = modes.statistics_updates((node for node in nodes if node.output[0] in needed), algorithm.taken)
    weights = choose_weights(combined(result, [algorithm.graph]), loss_name, selection)

    gradients = {weight.name: algorithm.name(f"{weight.name}_grad") for weight in weights}
    leaves = dict.fromkeys(value.name for value in (*graph.input, *algorithm.graph.input, *graph.initializer))
    xs, zs = list(gradients), [name for name in leaves if name in needed and name not in gradients]
    algorithm.graph.node.append(make_gradient(xs, zs, loss_name, list(gradients.values())))
    if max_norm is not None:
        gradients = clip_gradients(algorithm, weights, gradients, max_norm)
    add_optimizer(algorithm, method, learning_rate, weights, gradients)
    for tensor in graph.initializer:
        if tensor.name in updates:
            new = algorithm.node("Identity", [updates[tensor.name]], f"{tensor.name}_next")
            algorithm.assign(tensor.name, new, tensor_type(tensor))

    result.training_info.append(algorithm.info)
    result.ir_version = max(result.ir_version, TRAINING_IR)
    if TRAINING_DOMAIN not in opsets_of(result):
        result.opset_import.append(helper.make_opsetid(TRAINING_DOMAIN, 1))
    return result
