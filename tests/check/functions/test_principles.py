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
    assert status(torch.median, (x,)) != "fail"
    assert status(lambda x: scaled(2)(x).median(), (x,)) != "pass"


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
