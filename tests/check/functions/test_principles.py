"""What a verdict claims, each on a function that once got the wrong one."""

import numpy as np
import pytest

from gradcheck import gradcheck

torch = pytest.importorskip("torch")


def normal(*shape, dtype=torch.float64, seed=3):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape)).to(dtype)


def status(*arguments, **options):
    return gradcheck(*arguments, raise_exception=False, **options).status


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *xs):
            ctx.save_for_backward(*xs)
            return forward(*xs)

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    return Custom.apply


def scaled(factor):
    return custom(torch.clone, lambda g, x: factor * g)


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.6, "fail")])
def test_a_narrow_path_beside_a_wide_one_is_measured_in_float64(factor, wanted):
    w = normal(6, 6, dtype=torch.float32, seed=1) / 2

    def block(x):
        x = scaled(factor)(x)
        with torch.autocast("cpu", torch.bfloat16):
            return x + 0.2 * (x @ w).tanh().float()

    assert status(block, (normal(2, 6, dtype=torch.float32),)) == wanted


@pytest.mark.parametrize("factor", [1, 1.03])
def test_a_solver_may_give_its_implicit_slope(factor):
    def solve(a):
        x = a
        while np.abs((new := a + 0.4 * np.cos(x)) - x).max() > 1e-8:
            x = new
        return new

    found = status(solve, (normal(8).numpy(),), vjp=lambda g, a: factor * g / (1 + 0.4 * np.sin(solve(a))))
    assert (found == "fail") == (factor != 1)


def test_the_shares_of_a_large_tie_at_a_middle_rank_add_up_to_one():
    x = (normal(600) - 0.5).relu()
    assert status(torch.median, (x,)) in ("pass", "inconclusive")
    assert status(lambda x: scaled(2)(x).median(), (x,)) in ("fail", "inconclusive")


def test_a_parameter_that_is_reached_through_a_closure_is_moved_and_put_back():
    layer = torch.nn.Linear(3, 2)
    before = layer.weight.detach().clone()

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.call = layer, lambda x: layer(x).sin()

        def forward(self, x):
            return self.call(x)

    result = gradcheck(Wrapper(), (normal(2, 3, dtype=torch.float32),), weights=True)
    assert result.judged == 6 + 6 + 2
    assert torch.equal(layer.weight, before) and layer.weight.grad is None


def test_marked_arguments_are_the_variables():
    product = custom(torch.mul, lambda g, x, mask: (g * mask, torch.zeros_like(mask)))
    assert status(product, (normal(5).requires_grad_(), normal(5, seed=1))) == "pass"
    assert status(product, (normal(5), normal(5, seed=1))) == "fail"


def test_one_tensor_given_twice_stays_one():
    x = normal(5).requires_grad_()
    square = custom(torch.square, lambda g, x: g * x)
    assert status(lambda a, b: square(a) if a is b else a * b, (x, x)) == "fail"
    assert status(torch.mul, (x, x)) == "pass"


def test_a_backward_may_not_write_into_its_cotangent():
    assert status(custom(torch.exp, lambda g, x: g.contiguous().mul_(x.exp())), (normal(5),)) == "fail"


def test_a_backward_may_not_keep_its_input_outside_the_call():
    kept = []

    def forward(x):
        kept[:] = [x.detach().clone()]
        return x.exp()

    assert status(custom(forward, lambda g, _: g * kept[0].exp()), (normal(5),)) == "fail"


def test_a_narrow_argument_loosens_only_what_it_reaches():
    arguments = normal(5), normal(5).bfloat16()
    assert status(lambda x, z: (x.exp(), -z), arguments) == "pass"
    assert status(lambda x, z: (scaled(1.01)(x).exp(), -z), arguments) == "fail"


def test_tangents_are_also_given_at_once():
    a, b = normal(2, 5).numpy()
    assert status(np.add, (a, b), jvp=lambda t, a, b: t[0] + t[1]) == "pass"
    assert status(np.add, (a, b), jvp=lambda t, a, b: t[0] if t[0].any() else t[1]) == "fail"


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.01, "fail")])
def test_terms_that_cancel_out_of_sight_may_round_a_slope_that_is_small_by_chance(factor, wanted):
    x, step = np.float32([0.013, 0.02, -0.04, 0.03, 2.1]), np.float32(0.0042)

    def vjp(g, x):
        return np.float32(factor) * (g / step * np.cos(x + step) - g / step * np.cos(x))

    assert status(lambda x: (np.sin(x + step) - np.sin(x)) / step, (x,), vjp=vjp) == wanted


@pytest.mark.parametrize(("seed", "count"), [(2, 2000), (8, 20000), (45, 2000)])
def test_many_small_kinks_within_a_coarse_step_accuse_nobody(seed, count):
    rows, w = normal(count, 5, seed=seed).float().numpy(), normal(5, seed=99 + seed).float().numpy()
    rows *= np.sign(normal(count, 1, seed=50 + seed).float().numpy())

    def hinge(w):
        return np.maximum(0, 1 - rows @ w.astype(np.float32)).mean()

    def vjp(factor):
        return lambda g, w: np.float32(-factor * g * rows.T.astype(float) @ (rows @ w < 1) / count)

    assert status(hinge, (w,), vjp=vjp(1)) in ("pass", "inconclusive")
    assert status(hinge, (w,), vjp=vjp(1.05)) == "fail"


def test_a_row_that_its_mask_absorbs_accuses_nobody():
    mask = torch.zeros(4, 4).index_fill(0, torch.tensor(0), torch.finfo(torch.float32).min)
    assert status(lambda x: (x + mask).softmax(-1), (normal(4, 4).float(),)) == "inconclusive"


@pytest.mark.parametrize(("factor", "wanted"), [(1, "inconclusive"), (-1, "fail")])
def test_a_quantiser_may_give_its_slope_across_the_stairs(factor, wanted):
    def quantised(x):
        return torch.fake_quantize_per_tensor_affine(scaled(factor)(x), 0.02, 0, -128, 127)

    assert status(quantised, (normal(8, seed=0).float(),)) == wanted


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.05, "fail")])
def test_a_detached_narrow_copy_loosens_no_gradient(factor, wanted):
    assert status(lambda x: (y := scaled(factor)(x).sin(), y.detach().bfloat16()), (normal(8),)) == wanted


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (0, "fail")])
def test_a_path_through_a_floats_bits_is_measured(factor, wanted):
    def forward(x):
        return 2 * x + (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32)

    assert status(custom(forward, lambda g, x: g * (2 + factor * x.sign())), (normal(8).float(),)) == wanted


@pytest.mark.parametrize(("least", "wanted"), [(0, "pass"), (1e-4, "fail")])
def test_one_vanishing_output_does_not_excuse_tiny_cotangents_elsewhere(least, wanted):
    function = custom(torch.exp, lambda g, x: g * (g.abs() > least) * x.exp())
    assert status(function, (torch.tensor([1, -50, 0.3, 2]),)) == wanted


def test_an_unwritten_workspace_is_no_kink():
    targets, lengths = torch.tensor([[1, 2, 3], [2, 1, 1]] * 4), torch.tensor([3, 1] * 4)

    def loss(x):
        logits = scaled(1.01)(x).log_softmax(2)
        return torch.nn.functional.ctc_loss(logits, targets, torch.tensor([12, 5] * 4), lengths)

    assert status(loss, (normal(12, 8, 7),)) == "fail"


def test_a_hook_need_not_expect_an_absent_gradient():
    layer, norms = torch.nn.Linear(8, 3), []
    layer.weight.register_hook(lambda g: norms.append(g.norm()))
    assert status(layer, (normal(8).float(),), weights=True) == "pass"


def test_a_reentrant_checkpoint_is_refused_by_name():
    from torch.utils.checkpoint import checkpoint

    result = gradcheck(
        lambda x: checkpoint(torch.sin, x, use_reentrant=True), normal(3), raise_exception=False
    )
    assert result.status == "unsupported" and "use_reentrant=False" in result.message


def test_a_gross_fault_is_not_called_imprecise_for_its_smallest_elements():
    result = gradcheck(lambda x: scaled(1.02)(x).cumsum(1), normal(30, 30).float(), raise_exception=False)
    assert result.reason == "wrong-value"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.01, "fail")])
def test_a_singularity_that_the_function_never_leaves_excuses_nothing(factor, wanted, dtype):
    a, b = (torch.linalg.qr(normal(4, 2, seed=seed)).Q.to(dtype) for seed in (0, 1))
    assert status(lambda a, b: torch.linalg.pinv(scaled(factor)(a) @ b.T, rtol=1e-4), (a, b)) == wanted


def test_a_jump_in_another_argument_excuses_nothing():
    def loss(x, target):
        return scaled(1.01)(x).exp() - target * x + (target > 1) / 10

    assert status(loss, (torch.tensor([4.0, 3.5]), torch.tensor([0.9, 1.5]))) == "fail"
