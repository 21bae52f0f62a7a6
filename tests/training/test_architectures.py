"""Exports of varied networks train as PyTorch trains them, under default settings and without a warning."""

import copy
import io
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import GuessedWeightsWarning, Trainer, training_model

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

STEPS = 20
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class Net(nn.Module):
    """A module of a function and its parts. A tensor is a parameter, unless `buffers` names it."""

    def __init__(self, function, buffers=(), **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if name in buffers:
                self.register_buffer(name, part)
            else:
                setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.function(self, x)


def zero_biases(net):
    for name, parameter in net.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
    return net


def mlp():
    """Its equal norms are merged, and its biases of zeros merged or dropped."""
    hidden = [layer for _ in range(2) for layer in (nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU())]
    return zero_biases(nn.Sequential(*hidden, nn.Linear(16, 3))), torch.randn(8, 16)


def residual_cnn():
    def block():
        layers = [nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1, groups=2)]
        return Net(lambda net, x: x + net.body(x), body=nn.Sequential(*layers))

    ending = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), block(), block(), *ending)
    return zero_biases(net), torch.randn(3, 2, 8, 8)


def unet():
    def forward(net, x):
        skip = net.first(x)
        return net.reconstruct(torch.cat([skip, net.up(net.down(skip))], 1))

    def stage(layer):
        return nn.Sequential(layer, nn.GroupNorm(2, 4), nn.Tanh())

    stages = {
        "first": nn.Conv2d(1, 4, 3, padding=1),
        "down": nn.Conv2d(4, 4, 2, 2),
        "up": nn.ConvTranspose2d(4, 4, 2, 2),
    }
    parts = {name: stage(layer) for name, layer in stages.items()}
    return Net(forward, reconstruct=nn.Conv2d(8, 2, 1), **parts), torch.randn(2, 1, 4, 4)


def decoder():
    """Its layers are copies of one, so their weights are merged, and so is what they make of the memory."""
    layer = nn.TransformerDecoderLayer(12, 2, 8, 0, "gelu", batch_first=True)
    return Net(lambda net, x: net.layers(x, x.flip(1)), layers=nn.TransformerDecoder(layer, 2)), torch.randn(
        2, 3, 12
    )


def gpt():
    def forward(net, ids):
        x = net.tokens(ids) + net.positions(torch.arange(5))
        query, key, value = net.qkv(net.norm(x)).chunk(3, -1)
        scores = (query @ key.transpose(1, 2) / 8**0.5).masked_fill(net.causal[:5, :5] == 0, -torch.inf)
        return net.head(net.final(x + scores.softmax(-1) @ value))

    layers = {"tokens": nn.Embedding(11, 8), "positions": nn.Embedding(7, 8), "qkv": nn.Linear(8, 24)}
    layers |= {"norm": nn.LayerNorm(8), "final": nn.LayerNorm(8), "head": nn.Linear(8, 11, bias=False)}
    net = Net(forward, ["causal"], causal=torch.ones(7, 7).tril(), **layers)
    net.head.weight = net.tokens.weight
    return net, torch.randint(11, (3, 5))


def vision_transformer():
    def forward(net, images):
        patches = net.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([net.cls_token.expand(len(images), -1, -1), patches], 1) + net.pos_embed
        normed = net.norm(x)
        return net.head((x + net.attention(normed, normed, normed)[0])[:, 0])

    layers = {"patches": nn.Conv2d(1, 8, 2, 2), "attention": nn.MultiheadAttention(8, 2, batch_first=True)}
    tensors = {"cls_token": torch.zeros(1, 1, 8), "pos_embed": torch.randn(1, 5, 8)}
    return Net(forward, norm=nn.LayerNorm(8), head=nn.Linear(8, 3), **layers, **tensors), torch.randn(
        3, 1, 4, 4
    )


def lstm():
    layers = {"lstm": nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), "head": nn.Linear(8, 2)}
    return zero_biases(Net(lambda net, x: net.head(net.lstm(x)[0]), **layers)), torch.randn(2, 3, 3)


def siamese_gru():
    def forward(net, pair):
        first, second = (net.project(net.gru(side)[0]) for side in (pair[0], pair[1]))
        return first * second

    return Net(forward, gru=nn.GRU(3, 4), project=nn.Linear(4, 2)), torch.randn(2, 3, 2, 3)


def tied_autoencoder():
    def forward(net, x):
        return F.linear(net.encode(x).tanh(), net.encode.weight.T, net.bias)

    return Net(forward, encode=nn.Linear(5, 3), bias=torch.zeros(5)), torch.randn(2, 4, 5)


def mixture_of_experts():
    def forward(net, x):
        shares = net.gate(x).softmax(-1)
        return sum(shares[..., index, None] * expert(x) for index, expert in enumerate(net.experts))

    experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 5), nn.PReLU(), nn.Linear(5, 3)) for _ in range(2))
    return Net(forward, gate=nn.Linear(4, 2), experts=experts), torch.randn(2, 3, 4)


def export(net, x, dynamo, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
    file = None if dynamo else io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            copy.deepcopy(net).eval(), (x,), file, input_names=["x"], dynamo=dynamo, verbose=False, **options
        )
    return program.model_proto if dynamo else onnx.load_from_string(file.getvalue())


def assert_trains_as_pytorch(net, x, model, **settings):
    """Gives the trained model."""
    start = net.eval()(x).detach()
    target = torch.randn(start.shape)
    trainer = Trainer(training_model(model, loss="mse", optimizer="sgd", learning_rate=0.05, **settings))
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.mse_loss(net(x), target).backward()
        optimizer.step()
        trainer.step({"x": x.numpy(), "target": target.numpy()})
    trained, expected = trainer.export(), net(x).detach()
    (outputs,) = onnxruntime.InferenceSession(trained.SerializeToString()).run(None, {"x": x.numpy()})
    assert (expected - start).abs().max() > 0.01
    np.testing.assert_allclose(outputs, expected, 1e-4, 2e-5)
    return trained


ARCHITECTURES = (mlp, residual_cnn, unet, decoder, gpt, vision_transformer, lstm, siamese_gru)


@EXPORTERS
@pytest.mark.parametrize("make", [*ARCHITECTURES, tied_autoencoder, mixture_of_experts])
@pytest.mark.filterwarnings("error::gradcheck.GuessedWeightsWarning")
def test_the_outputs_match_pytorchs_after_training(make, dynamo):
    torch.manual_seed(0)
    net, x = make()
    trained = assert_trains_as_pytorch(net, x, export(net, x, dynamo))
    if make in (mlp, decoder, tied_autoencoder):  # The trained file can be trained further.
        assert_trains_as_pytorch(net, x, trained)


def scalars():
    """The exporter merges a parameter with a literal, folds an exponential and removes a division by 1."""
    values = {"gain": torch.tensor(1.5), "log_scale": torch.tensor(0.3), "temperature": torch.tensor(1.0)}

    def forward(net, x):
        return net.layer(x * 1.5) * net.gain * net.log_scale.exp() / net.temperature

    return Net(forward, layer=nn.Linear(4, 2), **values), torch.randn(5, 4)


def normalised_input():
    statistics = {"centre": torch.randn(4), "spread": torch.rand(4) + 0.5}
    net = Net(
        lambda net, x: net.layer((x - net.centre) / net.spread),
        statistics,
        layer=nn.Linear(4, 2),
        **statistics,
    )
    return net, torch.randn(5, 4)


def pruned():
    tensors = {"weight": torch.randn(3, 4), "mask": (torch.randn(3, 4) > 0).float()}
    return Net(lambda net, x: F.linear(x, net.weight * net.mask), ["mask"], **tensors), torch.randn(5, 4)


def relative_positions():
    def forward(net, x):
        return net.layer(x) + net.table[net.offsets].permute(2, 0, 1)

    tensors = {"table": torch.randn(5, 2), "offsets": torch.arange(3)[:, None] - torch.arange(3) + 2}
    return Net(forward, ["offsets"], layer=nn.Linear(4, 3), **tensors), torch.randn(2, 3, 4)


def parallel_norms():
    norms = {"first": nn.LayerNorm(8), "second": nn.LayerNorm(8)}
    return Net(lambda net, x: net.first(x) * net.second(x).tanh(), **norms), torch.randn(5, 8)


def recurrent_cell():
    return Net(lambda net, x: net.cell(x[1], net.cell(x[0])), cell=nn.GRUCell(4, 3)), torch.randn(2, 3, 4)


@pytest.mark.parametrize("make", [scalars, relative_positions, parallel_norms, recurrent_cell])
@pytest.mark.filterwarnings("error::gradcheck.GuessedWeightsWarning")
def test_declared_parameters_are_trained_whatever_the_exporter_made_of_them(make):
    torch.manual_seed(0)
    net, x = make()
    assert_trains_as_pytorch(net, x, export(net, x, dynamo=True))


@pytest.mark.parametrize(
    ("make", "dynamo", "words", "settings"),
    [
        (
            scalars,
            False,
            "  trained: 'gain', 'log_scale', 'temperature'",
            {"train": ["*", "gain", "log_scale", "temperature"]},
        ),
        (normalised_input, False, "not trained: 'centre', 'spread'", {"freeze": ["centre", "spread"]}),
        (pruned, True, "  trained: 'weight' .as a product with a mask", {"train": "weight"}),
    ],
)
@pytest.mark.filterwarnings("error::gradcheck.GuessedWeightsWarning")
def test_a_guess_is_named_until_an_argument_settles_it(make, dynamo, words, settings):
    torch.manual_seed(0)
    net, x = make()
    model = export(net, x, dynamo)
    with pytest.warns(GuessedWeightsWarning, match=words) as caught:
        assert_trains_as_pytorch(copy.deepcopy(net), x, model)
    assert [warning.filename for warning in caught] == [__file__]
    assert_trains_as_pytorch(net, x, model, **settings)


def test_a_product_of_parameters_warns_unless_the_export_keeps_them():
    torch.manual_seed(0)
    net, x = (
        Net(lambda net, x: x @ (net.u @ net.v), u=torch.randn(4, 2), v=torch.randn(2, 4)),
        torch.randn(5, 4),
    )
    with pytest.warns(GuessedWeightsWarning, match=r"in place of u and v.*optimize=False"):
        training_model(export(net, x, dynamo=True))
    assert_trains_as_pytorch(net, x, export(net, x, dynamo=True, optimize=False))


@EXPORTERS
def test_an_export_with_its_weights_in_constant_nodes_trains_alike(dynamo):
    torch.manual_seed(0)
    net, x = mlp()
    model = export(net, x, dynamo)
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]
    assert_trains_as_pytorch(net, x, model)
