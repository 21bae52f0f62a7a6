"""Models exported from PyTorch follow PyTorch's own loss curve. `pytest -s` prints the gaps."""

import io

import numpy as np
import onnx
import pytest

from gradcheck import Trainer, training_model

torch = pytest.importorskip("torch")
nn = torch.nn

STEPS, BATCH, CLASSES, RATE = 50, 32, 10, 0.02

NETWORKS = {
    "mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, CLASSES)
    ),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 12, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(48, CLASSES)),
    ),
}


def export(network, example):
    stream = io.BytesIO()
    torch.onnx.export(
        network, (example,), stream, input_names=["x"], dynamic_axes={"x": {0: "N"}}, dynamo=False
    )
    return onnx.load_from_string(stream.getvalue())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", NETWORKS)
def test_momentum_follows_the_loss_curve_of_pytorch(name, seed):
    torch.manual_seed(seed)
    network, prototypes = NETWORKS[name](), 2 * torch.randn(CLASSES, 1, 8, 8)
    labels = torch.randint(CLASSES, (STEPS, BATCH))
    images = prototypes[labels] + torch.randn(STEPS, BATCH, 1, 8, 8)
    trainer = Trainer(training_model(export(network, images[0]), optimizer="momentum", learning_rate=RATE))
    optimizer = torch.optim.SGD(network.parameters(), RATE, momentum=0.9)
    ours, theirs = [], []
    for x, target in zip(images, labels, strict=True):
        ours.append(trainer.step({"x": x.numpy(), "target": target.numpy()}))
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(network(x), target)).backward()
        optimizer.step()
        theirs.append(loss.item())
    gap = np.abs(np.subtract(ours, theirs)).max()
    print(f"{name}, seed {seed}: loss {theirs[0]:.3f} to {theirs[-1]:.3f}, largest gap {gap:.1e}")
    assert gap < 1e-3
    assert theirs[-1] < theirs[0] / 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parameters_that_are_merely_equal_train_apart_and_tied_ones_together():
    torch.manual_seed(0)
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    network = nn.Sequential(nn.LayerNorm(4), first, nn.LayerNorm(4), second)
    x, target = torch.randn(8, 4), torch.randint(4, (8,))
    trainer = Trainer(training_model(export(network, x), optimizer="sgd", learning_rate=0.5))
    trainer.step({"x": x, "target": target})
    nn.functional.cross_entropy(network(x), target).backward()
    for name, parameter in network.named_parameters():
        (key,) = {name, name.replace("1.weight", "3.weight")} & trainer.state().keys()
        np.testing.assert_allclose(
            trainer.state()[key], (parameter - 0.5 * parameter.grad).detach(), atol=1e-6
        )
