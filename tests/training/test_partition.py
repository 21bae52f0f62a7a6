"""Partitioned gradients, in one process and under mpiexec."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradcheck import GradcheckError, InputError, Trainer, check_partition, training_model
from gradcheck.training import LocalGroup
from gradcheck.training.partitioning import Partition, assign_owners
from gradcheck.training.stages import stages_of

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)

# What each rank's part is multiplied by, given the rank and the number of ranks.
FAULTS = {
    "averages": lambda rank, size: 1 / size,
    "drops": lambda rank, size: rank != size - 1,
    "doubles": lambda rank, size: 1 + (rank == 0),
}


class Faulty(LocalGroup):
    def __init__(self, size, factor):
        super().__init__(size)
        self.factor = factor

    def reduce(self, parts, owner):
        return super().reduce(
            {rank: part * self.factor(rank, self.size) for rank, part in parts.items()}, owner
        )


def assert_same_training(model, batches, ranks):
    alone, divided = Trainer(model), Trainer(model, ranks=ranks)
    for feeds in batches:
        assert divided.step(feeds) == pytest.approx(alone.step(feeds), rel=1e-5)
    assert divided.state().keys() == alone.state().keys()
    for name, value in alone.state().items():
        np.testing.assert_allclose(divided.state()[name], value, rtol=1e-4, atol=1e-6, err_msg=name)


def test_owners_are_balanced_by_size():
    sizes = {"a": 10, "b": 60, "c": 30, "d": 20, "e": 40, "f": 20}
    owners = assign_owners(sizes, 3)
    assert [sum(size for name, size in sizes.items() if owners[name] == rank) for rank in range(3)] == [
        60
    ] * 3


def test_a_rank_has_gradients_and_optimizer_state_for_its_own_weights_only(build):
    plan = Partition(*stages_of(training_model(build())), 2)
    assert plan.owners == {"w1": 0, "b1": 1, "w2": 1, "b2": 0}
    graph = plan.rank_model(0).graph
    assert {info.name for info in graph.input if info.name.endswith(("velocity", "squares"))} == {
        f"{weight}_{state}" for weight in ("w1", "b2") for state in ("velocity", "squares")
    }
    assert {info.name for info in graph.output} & set(plan.sums.values()) == {
        plan.sums["w1"],
        plan.sums["b2"],
    }
    assert [node.op_type for node in graph.node if node.domain] == ["Replicated"] * 4 + ["SumToOwner"] * 4
    assert len(plan.private) == 8


@pytest.mark.parametrize(("name", "ranks"), [("sgd", 2), ("momentum", 3), ("adagrad", 5), ("adam", 3)])
def test_ranks_train_as_one_does_on_uneven_and_empty_shards(build, batch, name, ranks):
    model = training_model(build(), optimizer=name, learning_rate=0.1)
    assert_same_training(model, [batch(count, count) for count in (1, 7, 2, 11)], ranks)


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_a_loss_of_the_models_own_may_be_a_sum_or_a_mean(build, batch, reduction):
    text = f"g (float[N,4] x) => (float[1,1] cost) {{ h = MatMul(x, w) a = Sin(h) cost = {reduction}(a) }}"
    model = training_model(build(text, {"w": (4, 3)}), loss="cost", optimizer="sgd", learning_rate=0.1)
    assert_same_training(model, [{"x": batch()["x"]}] * 2, 3)
    assert check_partition(model, {"x": batch()["x"]}, ranks=3)


def test_a_partitioned_run_resumes_with_another_number_of_ranks(build, batch):
    model = training_model(build(), learning_rate=0.1, freeze="b1")
    alone, divided = Trainer(model), Trainer(model, ranks=3)
    for trainer in (alone, divided):
        trainer.step(batch())
    resumed = Trainer(divided.checkpoint(), ranks=2)
    assert [resumed.step(batch()) for _ in range(3)] == pytest.approx([alone.step(batch()) for _ in range(3)])


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_check_passes_a_sum_and_catches_every_other_reduction(build, batch, ranks):
    model = training_model(build())
    assert check_partition(model, batch(), ranks=ranks).judged == 43
    for factor in FAULTS.values():
        with pytest.raises(GradcheckError, match="owns this gradient") as caught:
            check_partition(model, batch(), ranks=Faulty(ranks, factor))
        assert caught.value.result.reason == "wrong-value"


def test_the_check_serves_a_network_with_many_kinks_and_dropout(build, batch):
    text = """g (float[N,4] x) => (float[N,3] y) {
        h = MatMul(x, w1) a = Relu(h) d = Dropout(a, ratio, on) y = MatMul(d, w2) }"""
    weights = {"w1": (4, 128), "w2": (128, 3), "ratio": np.float32(0.5), "on": np.True_}
    model = training_model(build(text, weights))
    assert check_partition(model, batch(41), ranks=3)
    faulty = Faulty(3, FAULTS["drops"])
    assert check_partition(model, batch(41), ranks=faulty, raise_exception=False).status == "fail"


@pytest.mark.parametrize(
    ("nodes", "op_type"),
    [
        ("c = Softmax<axis = 0>(h)", "Softmax"),
        ("c = MeanVarianceNormalization<axes = [0]>(h)", "MeanVarianceNormalization"),
        ("t = Transpose(h) c = MatMul(h, t) d = MatMul(c, h)", "MatMul"),
        ("c, m, v = BatchNormalization<training_mode = 1>(h, s, b, mean, var)", "BatchNormalization"),
    ],
)
def test_an_operator_that_couples_the_batch_is_named(build, batch, nodes, op_type):
    last = "d" if "d =" in nodes else "c"
    text = f"g (float[N,4] x) => (float[N,3] y) {{ h = MatMul(x, w) {nodes} y = MatMul({last}, zeros) }}"
    weights = {"w": (4, 3), "zeros": np.zeros((3, 3), "f")} | dict.fromkeys(("s", "b", "mean", "var"), (3,))
    model = training_model(build(text, weights))
    result = check_partition(model, batch(), ranks=2, raise_exception=False)
    assert (result.status, result.node) == ("inconclusive", "c")
    with pytest.raises(InputError, match=f"the {op_type} that computes 'c' couples"):
        Trainer(model, ranks=2).step(batch())


def test_a_mean_over_a_mask_is_refused_even_where_the_masks_happen_to_agree(build):
    text = """g (float[N,4] x, float[N,4] mask) => (float cost) {
        h = Mul(x, w) kept = Mul(h, mask) total = ReduceSum<keepdims = 0>(kept)
        count = ReduceSum<keepdims = 0>(mask) cost = Div(total, count) }"""
    trainer = Trainer(training_model(build(text, {"w": (4,)}), loss="cost"), ranks=2)
    with pytest.raises(InputError, match="the Div that computes 'cost' couples"):
        trainer.step({"x": np.arange(24).reshape(6, 4), "mask": np.ones((6, 4))})


def test_what_cannot_be_divided_is_refused(build, stage, monkeypatch):
    fixed = training_model(build("g (float[2,4] x) => (float[2,3] y) { y = MatMul(x, w) }", {"w": (4, 3)}))
    with pytest.raises(InputError, match="symbolic size on axis 0"):
        Trainer(fixed, ranks=2)
    joint = stage(
        build("g (float[N] x) => (float[N] y) { p = Mul(x, a) y = Add(p, b) }", {"a": (1,), "b": (1,)}),
        """s () => (float[1] new) {
            ga, gb = ai.onnx.preview.training.Gradient<xs = ["a", "b"], zs = ["x"], y = "y">(a, b, x)
            new = Sum(a, ga, gb) }""",
        {"a": "new", "b": "new"},
    )
    with pytest.raises(InputError, match="gradients that different ranks own"):
        Trainer(joint, ranks=2)
    with pytest.raises(InputError, match="from 1 up"):
        Trainer(fixed, ranks=0)
    monkeypatch.setenv("PMI_SIZE", "3")
    with pytest.raises(InputError, match="mpiexec started 3"):
        Trainer(fixed, ranks=2)


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
def test_under_mpiexec_training_matches_one_process_and_faults_are_caught(build, batch, tmp_path, ranks):
    model, feeds = training_model(build(), learning_rate=0.1), batch()
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "batch.npz", **feeds)
    program = Path(__file__).with_name("mpi_rank.py")
    subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, program], cwd=tmp_path, check=True, timeout=300
    )

    alone = Trainer(model)
    losses = [alone.step({name: feed[:count] for name, feed in feeds.items()}) for count in (7, 2, 5, 7)]
    for name, value in Trainer(tmp_path / "saved.onnx").state().items():
        np.testing.assert_allclose(value, alone.state()[name], rtol=1e-4, atol=1e-6)
    for rank in range(ranks):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["losses"] == pytest.approx(losses, rel=1e-5)
        assert report["verdicts"] == {"sums": "pass"} | dict.fromkeys(FAULTS, "fail")
        assert ("no value for" if rank == 1 else "rank 1 failed") in report["error"]
