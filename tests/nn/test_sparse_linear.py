"""`nn.SparseLinear` and `nn.sparsify`."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import prune

import orchestrator
from orchestrator import nn
from orchestrator.nn import builds

QUICK = ["measure.max_time=0.05", "measure.min_time=0", "measure.min_samples=6"]


@pytest.fixture(
    params=[
        ("cpu", torch.float32),
        *(pytest.param(("cuda", t), marks=pytest.mark.gpu) for t in (torch.half, torch.float32)),
    ],
    ids=str,
)
def place(request):
    with torch.no_grad():
        torch.manual_seed(0)
        yield dict(zip(("device", "dtype"), request.param, strict=True))


def linear(k=72, m=50, sparsity=0.8, bias=True, **place):
    layer = torch.nn.Linear(k, m, bias, **place)
    layer.weight.data *= torch.rand_like(layer.weight) >= sparsity
    return layer


def assert_close(actual, expected):
    tolerance = 2e-5 if actual.dtype == torch.float32 else 4e-3
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("bias", "sparsity"), [(True, 0.8), (False, 0.995), (True, 1)])
def test_any_tokens_take_no_new_build(place, bias, sparsity, monkeypatch):
    dense = linear(bias=bias, sparsity=sparsity, **place)
    layer = nn.SparseLinear.from_linear(dense)
    monkeypatch.delattr(builds, "loaded")
    for shape in [(), (0,), (1,), (7,), (2, 9), (64,), (3, 0, 2), (3, 5, 21)]:
        x = torch.randn(*shape, 72, **place)
        assert_close(out := layer(x), dense(x))
        assert out.is_contiguous()
    for x in (torch.randn(72, 5, **place).T, torch.randn(145, **place)[1:].view(2, 72)):
        assert_close(layer(x), dense(x))


def test_it_follows_a_mask_of_torchs_pruning(place):
    dense = prune.l1_unstructured(torch.nn.Linear(72, 50, **place), "weight", 0.9)
    dense.weight_orig *= 2
    layer, x = nn.SparseLinear.from_linear(dense), torch.randn(3, 72, **place)
    assert layer.sparsity == pytest.approx(0.9)
    assert_close(layer(x), dense(x))


def test_its_state_is_that_of_a_linear_layer(place):
    first, second, x = linear(**place), linear(sparsity=0.5, **place), torch.randn(4, 72, **place)
    layer = nn.SparseLinear.from_linear(first)
    torch.testing.assert_close(layer.state_dict(), first.state_dict(), atol=0, rtol=0)
    layer.load_state_dict(second.state_dict())
    first.load_state_dict(layer.state_dict())
    assert_close(layer(x), first(x))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict({"weight": x}, strict=False)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]
    assert_close(layer(x), second(x))


def test_copies_are_whole_and_apart(place):
    layer, x = nn.SparseLinear.from_linear(linear(**place)), torch.randn(4, 72, **place)
    expected = layer(x)
    torch.save(layer, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), saved
    assert torch.equal(layer(x), expected)
    layer.load_state_dict(linear(**place).state_dict())
    assert all(torch.equal(one(x), expected) for one in copies)


def test_it_moves_through_types_that_it_cannot_run(place):
    dense, x = linear(**place), torch.randn(4, 72, **place)
    layer = nn.SparseLinear.from_linear(dense).to("cpu", torch.float64)
    with pytest.raises(ValueError, match="takes float32, and its weight is float64"):
        layer(x.cpu().double())
    assert torch.equal(layer.state_dict()["weight"], dense.weight.cpu().double())
    assert_close(layer.to(**place)(x), dense(x))


def test_its_weight_is_made_only_when_it_is_read(place, monkeypatch):
    dense = linear(**place)
    layer = nn.SparseLinear.from_linear(dense)
    assert torch.equal(layer.weight.T * 1, dense.weight.T)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        layer.weight.mul_(2)
    monkeypatch.delattr(nn.SparseLinear, "_dense")
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.size(0)) == ((50, 72), place["dtype"], 50)


def test_torchs_encoder_layer_calls_it(place, monkeypatch):
    encoder = torch.nn.TransformerEncoderLayer(72, 2, 50, batch_first=True, **place).eval()
    encoder.linear1, x = linear(**place), torch.randn(2, 5, 72, **place)
    expected, encoder.linear1 = encoder(x), nn.SparseLinear.from_linear(encoder.linear1)
    monkeypatch.delattr(nn.SparseLinear, "_dense")
    assert_close(encoder(x), expected)


def test_it_compiles_into_one_graph_for_any_tokens(place):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype)).relu() + self[0].weight[:, 0]

    dense = Model(linear(**place))
    model = Model(nn.SparseLinear.from_linear(dense[0]))
    backend = "aot_eager" if place["device"] == "cpu" else "inductor"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (3, 70):
        assert_close(compiled(x := torch.randn(tokens, 72, **place)), dense(x))
    model.load_state_dict((dense := Model(linear(**place))).state_dict())
    assert_close(compiled(x), dense(x))


@pytest.mark.gpu
def test_it_is_captured_in_a_cuda_graph():
    dense, x = linear(device="cuda", dtype=torch.half), torch.randn(4, 72).cuda().half()
    layer, graph = nn.SparseLinear.from_linear(dense), torch.cuda.CUDAGraph()
    assert layer.plan == "bitmap"
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    graph.replay()
    assert_close(out, dense(x))


def test_under_autocast_it_gives_the_type_that_linear_does():
    dense, x = linear(), torch.randn(4, 72).bfloat16()
    with torch.no_grad(), torch.autocast("cpu"):
        torch.testing.assert_close(
            nn.SparseLinear.from_linear(dense)(x), dense(x), atol=0.02, rtol=0
        )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda f: f(torch.randn(2, 72, requires_grad=True)), RuntimeError, "for inference"),
        (lambda f: f.requires_grad_()(torch.randn(2, 72)), RuntimeError, "for inference"),
        (lambda f: f(torch.randn(2, 71)), ValueError, "72 features"),
        (lambda f: f(torch.randn(2, 72).double()), ValueError, "torch.float64 on cpu"),
        (lambda f: f.from_linear(linear().half()), ValueError, "takes float32"),
        (lambda f: f.from_linear(linear(), "bitmap"), ValueError, "NVIDIA GPU"),
        (lambda f: f.from_linear(torch.nn.ReLU()), TypeError, "is a ReLU"),
        (lambda f: nn.sparsify(linear(), torch.randn(72)), TypeError, "from_linear"),
        (
            lambda f: nn.sparsify(torch.nn.Sequential(linear(sparsity=0)), ()),
            ValueError,
            "25% zeros",
        ),
    ],
)
def test_bad_calls_say_why(call, error, words):
    with pytest.raises(error, match=words):
        call(nn.SparseLinear.from_linear(linear()))


class Model(torch.nn.Module):
    """Its layers' fates don't hang on a close race: one saves nearly all, and one nothing."""

    def __init__(self, side, **place):
        super().__init__()
        self.blocks = torch.nn.ModuleList([linear(side, side, 0.995, **place)] * 2)
        small, self.hooked, self.unused = (linear(8, 8, 0.5, **place) for _ in range(3))
        self.add_module("0: a, b", small)
        self.hooked.register_forward_hook(lambda module, args, out: out * 2)
        self.norm = torch.nn.BatchNorm1d(8, **place)

    def forward(self, x, scale=1):
        x = self.blocks[1](self.blocks[0](x))
        return self.norm(self.hooked(self.get_submodule("0: a, b")(x[:, :8]))) * scale


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_sparsify_swaps_the_layers_that_win_and_logs_one_sweep(place, tmp_path, one_thread):
    side = 1536 if place["device"] == "cpu" else 4096
    model, x = Model(side, **place), torch.randn(32, side, **place)
    expected = model.eval()(x)
    model.train()
    examples = [x, {"x": x[:24], "scale": 2}]
    frame = nn.sparsify(model, examples, cuda_graphs=True, workdir=tmp_path, overrides=QUICK)
    assert model.training
    assert_close(model.eval()(x), expected)
    assert isinstance(model.blocks[0], nn.SparseLinear)
    assert model.blocks[0] is model.blocks[1]
    assert type(model.hooked) is type(model.unused) is torch.nn.Linear
    is_small_swapped = isinstance(model.get_submodule("0: a, b"), nn.SparseLinear)
    assert place["device"] == "cuda" or not is_small_swapped  # It loses by its call alone.
    swapped = frame[frame["swapped"] & (frame["op.m"] == side)]
    assert swapped[["layer", "tokens", "calls"]].values.tolist() == [
        ["blocks.0", 24, 2],
        ["blocks.0", 32, 2],
    ]
    errors = frame.set_index("layer")["error"]
    assert "hooks" in errors["hooked"]
    assert "never call" in errors["unused"]
    logged = orchestrator.results(workdir=tmp_path)
    assert set(logged["run_id"]) == set(frame["run_id"].dropna())
    assert set(logged["baseline_name"]) == {"torch linear"}


@pytest.mark.parametrize(("layers", "tokens"), [(1, [8]), (1, [8, 16]), (2, [8])])
def test_sparsify_takes_a_single_layer_or_number_of_tokens(layers, tokens, tmp_path, one_thread):
    model = torch.nn.Sequential(*(linear(32, 32) for _ in range(layers)))
    examples = [torch.randn(count, 32) for count in tokens]
    frame = nn.sparsify(model, examples, workdir=tmp_path, overrides=QUICK)
    expected = [[str(layer), count, "ok"] for layer in range(layers) for count in tokens]
    assert frame[["layer", "tokens", "status"]].values.tolist() == expected
