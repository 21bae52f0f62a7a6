"""PyTorch's own autograd as the thing under test, through `gradcheck()` and the drop-ins."""

from itertools import count

import pytest

from gradcheck import gradcheck

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
drop_in = pytest.importorskip("gradcheck.torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def square(backward=lambda g, x: 2 * g * x, jvp=lambda t, x: 2 * t * x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x * x

    Square.backward = staticmethod(lambda ctx, g: backward(g, *ctx.saved_tensors))
    Square.jvp = staticmethod(lambda ctx, t: jvp(t, *ctx.saved_tensors))
    return Square


def rows(tensor):
    """What a kernel reads that takes its argument for contiguous."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((size,), (1,), 0)[torch.arange(tensor.numel()) % size].reshape(tensor.shape)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_function_needs_no_vjp(dtype):
    x = torch.randn(3, 4).to(dtype)
    assert gradcheck(square().apply, (x,)) and gradcheck(square(), x)
    assert quietly(square(lambda g, x: 2.6 * g * x).apply, (x,)).status == "fail"


def second_time():
    calls = count()
    return lambda g, x: 2 * g * x * (1 + bool(next(calls)))


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda: lambda g, x: 2 * rows(g) * x, "non-contiguous cotangent"),
        (lambda: lambda g, x: 2 * g.view(-1).view(3, 4) * x, "non-contiguous cotangent"),
        (lambda: lambda g, x: 2 * g * x * (1 + (0 in g.stride())), "broadcast cotangent"),
        (lambda: lambda g, x: 2 * g * x * (1 + (g > 0).all()), "single sign"),
        (second_time, "the second time"),
    ],
)
def test_a_failure_says_what_it_took(backward, words):
    result = quietly(square(backward()).apply, (torch.randn(3, 4),))
    assert result.status in ("fail", "error") and words in result.message


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 3),
        lambda x: x[..., ::2],
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
)
def test_arguments_keep_their_strides_and_memory_format(view):
    x = view(torch.randn(2, 2, 2, 4))
    assert gradcheck(square().apply, (x,))
    assert quietly(square(lambda g, x: 2 * g * rows(x)).apply, (x,)).status == "fail"


def test_an_expanded_argument_and_one_that_is_written_to_are_judged():
    x = torch.randn(3, 1).expand(3, 4)
    assert gradcheck(torch.sin, (x,), forward_ad=True).judged == 24
    x = torch.tensor([-1.0, 2.0])
    assert gradcheck(nn.ReLU(inplace=True), (x,)) and x[0] == -1


@pytest.mark.parametrize(("handles", "status"), [(True, "pass"), (False, "error")])
def test_absent_cotangents_are_tried(handles, status):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x + 1, x + 2

        @staticmethod
        def backward(ctx, a, b):
            return a + b if not handles or (a is not None and b is not None) else a if b is None else b

    result = quietly(Both.apply, (torch.randn(3),))
    assert result.status == status and ("absent cotangents" in result.message) != handles


def test_second_order_and_forward_mode_each_catch_their_own_fault():
    x = torch.randn(5)
    assert gradcheck(square().apply, (x,), order=2, forward_ad=True)
    flat = square(lambda g, x: 2 * g * x.detach()).apply
    assert gradcheck(flat, (x,))
    assert (result := quietly(flat, (x,), order=2)).order == 2 and result.message.startswith("second order: ")
    assert quietly(square(jvp=lambda t, x: t * x).apply, (x,), forward_ad=True).message.startswith(
        "forward mode"
    )
    assert gradcheck(torch.neg, (x,), order=2)


def test_complex_sparse_and_lazy_tensors():
    z = torch.randn(4, dtype=torch.complex64)
    assert gradcheck(lambda z: (z.conj() * z.exp(), z.abs()), (z,), order=2, forward_ad=True)
    assert quietly(square().apply, (z,)).status == "fail"
    assert gradcheck(square(lambda g, z: 2 * g * z.conj()).apply, (z,)).judged == 8
    assert gradcheck(lambda w: F.embedding(torch.tensor([0, 2, 2]), w, sparse=True), (torch.ones(4, 3),))
    assert gradcheck(torch.sgn, (torch.tensor([1.0, -2.0]),))
    assert gradcheck(torch.sparse.mm, (torch.eye(3).to_sparse(), torch.randn(3, 2))).judged == 9


def test_nested_arguments_name_their_path():
    wrong = square(lambda g, x: g * x).apply
    params = {"w": [torch.randn(2), torch.randn(2), torch.randn(2)]}
    result = quietly(lambda params: {"y": params["w"][0] * wrong(params["w"][2])}, (params,))
    assert result.mismatch.name == "params['w'][2]"
    assert gradcheck(lambda x, dims, k: torch.topk(k * x.sum(dims), 2), (torch.randn(3, 4), [0], 0.5))


def test_an_argument_that_is_not_marked_may_go_without_a_gradient():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, k: ctx.save_for_backward(k) or x * k)
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[0], None))

    x, k = torch.randn(3), torch.randn(3)
    assert quietly(Scale.apply, (x, k)).status == "fail"
    assert gradcheck(Scale.apply, (x.requires_grad_(), k), order=2).unjudged_tensors == ("k",)


def test_a_detached_result_is_a_wrong_gradient():
    assert quietly(lambda x: x.detach().sin(), (torch.randn(3),)).status == "fail"
    result = gradcheck(lambda x: (x.sin(), x.detach()), (torch.randn(3),))
    assert (result.unjudged, result.unjudged_tensors) == (3, ("output[1]",))
    assert "autodiff does not follow it" in result.message


def test_a_given_vjp_may_call_autograd_on_its_arguments():
    def vjp(g, x):
        return torch.autograd.grad(x.sin(), x, g)

    assert gradcheck(torch.sin, (torch.randn(3),), vjp=vjp)
    assert quietly(torch.cos, (torch.randn(3),), vjp=vjp).status == "fail"


def seeded_noise(x):
    torch.manual_seed(1)
    return x * torch.rand_like(x)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: F.rms_norm(x, (2,)), [0.01, 0.02]),
        (seeded_noise, [1.0, 1.0, 1.0]),
        (lambda x: F.linear(x, torch.tensor([[1.0, 2.0], [3.0, -1.0]])).tanh(), [0.3, -0.2]),
    ],
)
def test_a_function_that_is_another_in_float64_is_judged_in_its_own_type(fn, x):
    assert gradcheck(fn, (torch.tensor(x),))
    assert quietly(lambda x: fn(x + 0.05 * (x - x.detach())), (torch.tensor(x),)).status == "fail"


@pytest.mark.parametrize("seed", range(4))
def test_eigenvectors_and_float32_networks_get_no_accusation(seed):
    torch.manual_seed(seed)
    assert quietly(lambda a: tuple(torch.linalg.eigh(a + a.T)), (torch.randn(5, 5),)).status != "fail"
    net = nn.Sequential(nn.Linear(300, 64), nn.ReLU(), nn.Linear(64, 10))
    assert (
        quietly(lambda x: F.cross_entropy(net(x), torch.tensor([1, 2])), (torch.randn(2, 300),)).status
        != "fail"
    )


def test_noise_from_terms_that_cancel_inside_the_backward_is_no_fault():
    x = 8 * torch.randn(20, 1)
    assert gradcheck(lambda x: F.layer_norm(x, (1,)), (x,))
    assert quietly(lambda x: F.layer_norm(x, (1,)) + 1e-4 * (x - x.detach()), (x,)).status == "fail"


def test_a_random_function_is_reported_as_random():
    result = quietly(nn.Dropout(0.5), (torch.randn(30),))
    assert result.status == "inconclusive" and "is random" in result.message


def test_a_mismatch_at_a_kink_inside_names_the_chain_rule():
    result = quietly(lambda x: x.relu() - (-x).relu(), (torch.tensor([0.0, 1.0]),))
    assert not result and "chain rule" in result.message
    assert "chain rule" not in quietly(square(lambda g, x: g * x).apply, (torch.randn(3),)).message


def cnn():
    layers = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3),
    ]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)), torch.randn(4, 3, 16, 16), "4"


def transformer():
    return (
        nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True),
        torch.randn(2, 10, 32),
        "linear1",
    )


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_module_passes_with_its_weights_and_is_left_as_found(make):
    module, x, _ = make()
    before, random = (
        {name: tensor.clone() for name, tensor in module.state_dict().items()},
        torch.get_rng_state(),
    )
    result = gradcheck(module, (x,), weights=True)
    size = x.numel() + sum(parameter.numel() for parameter in module.parameters())
    assert result.judged + result.unjudged == size and result.judged > 0.9 * size
    for name, after in module.state_dict().items():
        assert after.dtype == before[name].dtype and torch.equal(after, before[name]), name
    assert all(parameter.grad is None for parameter in module.parameters()) and torch.equal(
        random, torch.get_rng_state()
    )


@pytest.mark.parametrize("where", ["parameter", "output"])
@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_module_with_one_layer_off_fails_and_names_a_parameter(make, where):
    module, x, name = make()
    layer = module.get_submodule(name)
    if where == "parameter":
        layer.weight.register_hook(lambda g: 1.01 * g)
    else:
        layer.register_full_backward_pre_hook(lambda _, g: (1.01 * g[0],))
    result = quietly(module, (x,), weights=True)
    assert result.status == "fail" and result.mismatch.name in dict(module.named_parameters())


def test_tied_recurrent_and_frozen_parameters():
    assert gradcheck(nn.LSTM(3, 4), (torch.randn(5, 2, 3),), weights=True).judged > 150
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    net[0].bias.requires_grad_(False)
    assert gradcheck(net, (torch.randn(2, 3),), weights=True).judged == 6 + 9 + 3
    assert gradcheck(net, (torch.randn(2, 3),), wrt="2.bias", order=2).order == 2
    assert gradcheck(nn.Embedding(4, 2), (torch.tensor([0, 3, 0]),), weights=True).judged == 8


def test_arguments_that_the_function_takes_from_its_closure_are_moved_in_place():
    layer, x = nn.Linear(3, 2).double(), torch.randn(4, 3, dtype=torch.float64)
    before, wrong = layer.weight.clone(), square(lambda g, x: g * x).apply
    assert drop_in.gradcheck(lambda *_: layer(x).sin(), tuple(layer.parameters()))
    assert not drop_in.gradcheck(lambda *_: wrong(layer(x)), tuple(layer.parameters()), raise_exception=False)
    assert torch.equal(layer.weight, before) and layer.weight.grad is None


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_saturated_attention_takes_fewer_calls_than_one_for_each_element(factor):
    calls, args = count(), tuple(9 * torch.randn(4, 4, 16, 8, dtype=torch.float64) for _ in "qkv")

    def attention(q, k, v):
        next(calls)
        y = F.scaled_dot_product_attention(q, k, v)
        return y.detach() + factor * (y - y.detach())

    assert quietly(attention, args).status == ("pass" if factor == 1 else "fail")
    assert next(calls) < args[0].numel()


def test_messages_name_the_arguments_of_an_autograd_function_and_of_a_custom_op():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(values, gain):
            return values * gain

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[1], 2 * g * ctx.saved_tensors[0]

    schema = "(Tensor values, Tensor gain) -> Tensor"
    op = torch.library.custom_op("gradcheck_tests::scale", Scale.forward, mutates_args=(), schema=schema)
    op.register_autograd(Scale.backward, setup_context=Scale.setup_context)
    packet, arguments = torch.ops.gradcheck_tests.scale, (torch.randn(3), torch.randn(3))
    for fn in (Scale, Scale.apply, op, packet, packet.default):
        assert quietly(fn, arguments).tensor == "gain"
        assert gradcheck(fn, arguments, wrt="values")


def test_many_leaves_take_no_more_calls_than_few():
    def calls_for(leaves):
        calls = count()

        def fn(tensors):
            next(calls)
            return [x.sin() for x in tensors]

        assert gradcheck(fn, ([torch.rand(4, dtype=torch.float64) + 2 for _ in range(leaves)],))
        return next(calls)

    assert calls_for(100) <= calls_for(10) + 2 < 4 * 10
