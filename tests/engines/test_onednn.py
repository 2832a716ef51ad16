"""On a processor where oneDNN is the faster kernel, every path uses it and gives what the model itself gives."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from pytest_circuitlens import Task
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._engines.incremental import network
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._modules import kernels
from pytest_circuitlens._modules.routing import fast_products
from pytest_circuitlens.discovery import rank
from tests.claims import ENGINES, assert_close, claim_on
from tests.engines.device_work import maps, texts, untied
from tests.models import ARCHITECTURES, random_rows, tiny_model
from tests.oracle import answered, own_scores, own_scores_without, with_lora

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*group of one prompt"),
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN"),
]
ROWS = random_rows(6, lengths=(5,))


@pytest.fixture
def calls(monkeypatch):
    """Makes the trial pick oneDNN for matrices of any size, and lists the weights and options that it gets."""
    seen, onednn = [], kernels.onednn

    def counted(x, weight, bias=None, **options):
        seen.append({"weight": weight, **options})
        return onednn(x, weight, bias, **options)

    monkeypatch.setattr(kernels, "onednn", counted)
    monkeypatch.setattr(kernels, "onednn_gain", lambda: 4)
    monkeypatch.setattr(kernels, "SMALLEST", 1)
    return seen


def check(model, **method):
    claim = claim_on(model, rows=ROWS, ablation="resample", **method)
    assert_close(claim.scores(), own_scores(model, ROWS))
    for layer in (0, 2):
        assert_close(claim.scores(without=(layer, 1)), own_scores_without(model, ROWS, layer, 1))
    return claim


def test_the_trial_runs():
    assert 0.01 < kernels.onednn_gain.__wrapped__() < 100


@ENGINES
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma2"])
def test_both_engines_use_it(calls, architecture, engine):
    claim = check(tiny_model(architecture), engine=engine)
    assert claim.engine_name == engine.replace("auto", "incremental")
    assert any(call["weight"].is_mkldnn for call in calls) == (engine == "auto")
    assert calls


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_without_ample_room_no_weight_is_copied(calls, monkeypatch, architecture):
    monkeypatch.setattr(network, "free_memory", lambda device: 0)
    assert check(tiny_model(architecture)).engine_name == "incremental"
    assert calls
    assert not any(call["weight"].is_mkldnn for call in calls)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_where_the_kernels_are_level_only_the_gelu_goes_to_it(calls, monkeypatch, architecture):
    monkeypatch.setattr(kernels, "onednn_gain", lambda: 1)
    assert check(tiny_model(architecture)).engine_name == "incremental"
    assert any(call.get("gelu") for call in calls)
    assert {call["weight"].shape for call in calls} <= {(128, 32), (48, 32)}  # into the MLP


def test_a_user_can_turn_it_off(calls, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    check(tiny_model("gpt2"))
    assert not calls


def test_an_adapter_and_a_hook_keep_their_effect_and_their_batches(calls):
    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda mlp, _, x: x + mlp.down_proj(mlp.up_proj(x)) / 9)
    claim = check(with_lora(model, "q_proj", "v_proj"))
    with binding_of(claim).opened() as study:
        assert len(study.runner.default.load().split(claim.prompts)) == 1
    assert calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parts", ["heads", "edges"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_ranking_is_that_of_the_default_kernel(calls, monkeypatch, architecture, parts, dtype):
    def ranked():
        model = tiny_model(architecture)
        task = Task(answered(model, ROWS))
        found = rank(model.to(dtype), task, parts, steps=2)
        assert all(weight.grad is None for weight in model.parameters())
        return found

    with Workspace(cache=None).active():
        fast = ranked()
    assert calls
    monkeypatch.setattr(kernels, "onednn_gain", lambda: 0)
    calls.clear()
    with Workspace(cache=None).active():
        plain = ranked()
    assert not calls
    assert dict(fast.scores) == pytest.approx(dict(plain.scores), abs=1e-4)


def test_so_are_the_maps_and_the_texts(calls, monkeypatch):
    fast_maps, fast_texts = maps(untied()), texts(untied())
    assert calls
    monkeypatch.setattr(kernels, "onednn_gain", lambda: 0)
    assert_close(fast_maps, maps(untied()))
    assert fast_texts == texts(untied())


LAYOUTS = {
    "dense": lambda: torch.randn(1024, 40),
    "transposed": lambda: torch.randn(40, 1000).T,
    "transposed, with columns 4 KB apart": lambda: torch.randn(40, 1024).T,
    "a slice": lambda: torch.randn(1000, 80)[:, :40],
    "a transposed slice": lambda: torch.randn(40, 2000)[:, :1000].T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_reaches_it_dense(calls, layout):
    torch.manual_seed(0)
    weight, x = LAYOUTS[layout](), torch.randn(2, 70, 40)
    bias = torch.randn(2 * len(weight))[::2]
    assert_close(kernels.linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))
    assert calls
    assert all(c["weight"].is_contiguous() or c["weight"].T.is_contiguous() for c in calls)


@pytest.mark.parametrize("shape", [(40,), (0, 40), (1, 40), (2, 3, 4, 40)])
def test_any_shape_of_input(calls, shape):
    x, weight = torch.randn(shape), torch.randn(50, 40)
    torch.testing.assert_close(kernels.linear(x, weight), F.linear(x, weight))


def test_the_fused_gelu_is_as_exact_as_torchs_and_hides_no_nan():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e6, 1e6, torch.nan])])[:, None]
    fused, true = kernels.onednn(x, torch.ones(1, 1), gelu=True), F.gelu(x.double(), approximate="tanh")
    torch.testing.assert_close(fused.double(), true, rtol=2e-7, atol=4e-7, equal_nan=True)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            function(*args, **kwargs or {}) * 2 if function is F.linear else function(*args, **kwargs or {})
        )


class TestWhatTheUsersCodeMayDo:
    """Each gives the same inside the context as outside it."""

    @pytest.fixture
    def same(self, calls):
        torch.manual_seed(0)
        module, x = torch.nn.Linear(8, 8), torch.randn(3, 8)

        def compare(work, *, gradients=False):
            with torch.set_grad_enabled(gradients):
                expected = work(module, x)
                with fast_products(module.weight, module.parameters()):
                    torch.testing.assert_close(work(module, x), expected)

        compare(lambda module, x: module(x))
        assert calls
        return compare

    def test_autocast(self, same):
        same(torch.autocast("cpu")(lambda module, x: module(x)))

    def test_a_gradient_of_the_weights(self, same):
        same(torch.enable_grad()(lambda module, x: torch.autograd.grad(module(x).sum(), module.weight)))

    def test_vmap_and_forward_mode(self, same):
        same(lambda module, x: torch.vmap(module)(x))
        same(lambda module, x: torch.func.jvp(module, (x,), (x,)))

    def test_a_second_derivative_through_an_edit_in_place(self, same):
        def curvature(module, x):
            x = x.clone()[None].requires_grad_()
            (slope,) = torch.autograd.grad(module(module(x).tanh_()).square().sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), x)

        same(curvature, gradients=True)

    def test_a_gradient_through_a_matrix_that_is_an_activation(self, same):
        def slope(module, x):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(F.linear(x, 2 * x).square().sum(), x)

        same(slope, gradients=True)

    def test_a_gradient_through_a_bias_that_is_an_activation(self, same):
        def slope(module, x):
            bias = x[0].clone().requires_grad_()
            return torch.autograd.grad(F.linear(x, module.weight, bias).square().sum(), bias)

        same(slope, gradients=True)

    def test_a_gradient_of_a_hooks_own_weights_during_a_ranking(self, same):
        own = torch.nn.Linear(8, 8)
        same(lambda module, x: torch.autograd.grad(own(module(x)).sum(), own.weight), gradients=True)

    def test_a_product_written_with_an_operator(self, same, calls):
        calls.clear()
        same(lambda module, x: (x @ module.weight.T, torch.matmul(x[0], module.weight), x @ x[0]))
        assert len(calls) == 2

    def test_a_mode_that_was_on_before(self, calls):
        module, x = torch.nn.Linear(8, 8), torch.randn(3, 8)
        with torch.no_grad():
            expected = 2 * module(x)
            with Doubling(), fast_products(module.weight, module.parameters()):
                torch.testing.assert_close(module(x), expected)
