"""A loaded kernel, on all that callers may hand it."""

import gc
import json
import operator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.kernels.common.program import Program
from orchestrator.runtime import buffers
from orchestrator.runtime.build import Launch, Manifest
from orchestrator.runtime.kernel import Kernel
from orchestrator.util.files import write_files
from tests import packages, support
from tests.packages import BY_HEAD, ON_DEVICES, winner

torch = pytest.importorskip("torch")


class Foreign:
    """An array of a library that has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def as_numpy(array):
    return array.double().cpu().numpy() if torch.is_tensor(array) else array


def unaligned(array):
    tensor = torch.as_tensor(array)
    moved = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return moved if torch.is_tensor(array) else moved.numpy()


def strided(array):
    tensor = torch.as_tensor(array).mT.contiguous().mT
    return tensor if torch.is_tensor(array) else tensor.numpy()


@pytest.mark.parametrize(("name", "kind"), ON_DEVICES)
def test_every_kind_of_winner_passes_the_check_again_and_again(name, kind):
    it = winner(name, kind)
    kernel = Kernel(it.package)
    kernel(*(array * 0 for array in it.inputs))
    it.check(kernel(*it.inputs))
    assert [shape for shape, _ in kernel.inputs.values()] == [x.shape for x in it.inputs]


def test_a_packed_output_unpacks_to_the_masked_product(device):
    for name, case in {"tvm by head": BY_HEAD, "tvm all blocks": None, "tvm empty": None}.items():
        it = winner(name, device.kind)
        kernel = Kernel(it.package)
        out, (w, i) = kernel(*it.inputs), map(as_numpy, it.inputs)
        mask = kernel.mask if kernel.mask.ndim == 2 else np.tile(kernel.mask, (2, 1, 1))
        expected = (w * kernel.masks.get("weight_mask", 1)) @ i.mT * mask
        for packed in (out, torch.as_tensor(out).cpu(), Foreign(out)):
            found = torch.from_dlpack(kernel.to_dense(packed))
            np.testing.assert_allclose(as_numpy(found), expected, rtol=2e-3, atol=1e-3)
        if case:
            assert (mask == case.arrays()[2]).all()
    with pytest.raises(ValueError, match=r"out should have the shape \(4, 0, 4, 4\), not \(3,\)"):
        kernel.to_dense(np.zeros(3))


@pytest.mark.parametrize("name", ["tvm by head", "template by head"])
def test_any_array_will_do_and_the_result_is_of_its_kind(name, device):
    it = winner(name, device.kind)
    kernel = Kernel(it.package)
    forms = [unaligned, strided, torch.as_tensor, Foreign, lambda x: Foreign(strided(x))]
    if device.kind == "cpu":
        forms += [lambda x: np.broadcast_to(x, x.shape), lambda x: x[:, ::-1].copy()[:, ::-1]]
    for form in forms:
        out = kernel(*map(form, it.inputs))
        assert torch.is_tensor(out) == (form is torch.as_tensor or device.kind == "cuda")
        it.check(out if device.kind == "cuda" else np.asarray(out))
    for form in (lambda x: x, unaligned, strided):
        target = form(out * np.nan)
        assert kernel(*it.inputs, out=target) is target
        it.check(target)


def test_an_output_may_be_its_own_input():
    it = packages.packed(
        packages.unmasked(packages.dense.matmul(64, 64, 64))("float32"),
        support.cpu(),
        packages.Tvm(),
    )
    a = it.bench.host.upload(it.inputs[0])
    it.check(Kernel(it.package)(a, it.inputs[1], out=a))


def test_an_updated_input_is_changed_in_place_in_any_form():
    it = winner("tvm update", "cpu")
    kernel = Kernel(it.package)
    assert (list(kernel.inputs)[2], list(kernel.outputs)) == ("totals", ["totals", "counts"])
    for form in (lambda x: x, unaligned, strided, torch.as_tensor):
        rows, index, totals = it.inputs
        totals, counts = form(totals), np.empty(kernel.outputs["counts"][0], np.int32)
        results = kernel(rows, index, totals, out=counts)
        assert (results[0] is totals, results[1] is counts) == (True, True)
        it.check((np.asarray(totals), counts))
    with pytest.raises(ValueError, match="totals is read-only"):
        kernel(rows, index, np.broadcast_to(totals, totals.shape))


def test_out_has_an_array_for_each_output(device):
    it = winner("tvm stats", device.kind)
    kernel = Kernel(it.package)
    outs = tuple(unaligned(out * np.nan) for out in kernel(*it.inputs))
    assert all(map(operator.is_, kernel(*it.inputs, out=outs), outs))
    it.check(outs)
    with pytest.raises(TypeError, match=r"out should have 3 arrays \(O, mean, rstd\), and has 1"):
        kernel(*it.inputs, out=outs[0])


def test_bad_arrays_are_named(device):
    it = winner("tvm by head", device.kind)
    kernel, (w, i) = Kernel(it.package), map(torch.as_tensor, it.inputs)
    elsewhere = Foreign(i)
    elsewhere.__dlpack_device__ = lambda: (10, 3)
    for arrays, error, message in [
        ((w,), TypeError, r"it takes 2 arrays \(W, I\), and got 1"),
        ((w, i.double()), TypeError, r"I should be float\d\d, and is float64"),
        ((w, i.bfloat16()), TypeError, "(?i)^I .*bfloat16"),
        ((w[:, 1:], i), ValueError, r"W should have the shape \(4, 70, 16\), not \(4, 69, 16\)"),
        ((w.tolist(), i), TypeError, "W should be a NumPy, torch or other DLPack array"),
        ((w, elsewhere), ValueError, "I is on rocm:3, and the kernel runs on"),
        ((w, i.clone().requires_grad_()), ValueError, "I requires a gradient"),
    ]:
        with pytest.raises(error, match=message):
            kernel(*arrays)
    with pytest.raises(ValueError, match="out should have the shape"):
        kernel(w, i, out=w)
    with pytest.raises(TypeError, match="no static input"):
        kernel.prepare(w)
    with torch.no_grad():
        assert torch.equal(kernel(w, i.clone().requires_grad_()), kernel(w, i))


@pytest.mark.parametrize(("name", "kind"), [c for c in ON_DEVICES if "static" in c.values[0]])
def test_prepared_weights_stay_apart_also_among_threads(name, kind):
    it = winner(name, kind)
    kernel, (w, i) = Kernel(it.package), it.inputs
    assert it.package.build.manifest.setup
    changing = w + 0
    one = kernel.prepare(changing)
    changing *= 0
    other = kernel.prepare(changing)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda call: call(i), [one, other, lambda i: kernel(w, i)] * 4))
    assert not any(out.any() for out in outs[1::3])
    for out in (*outs[::3], *outs[2::3]):
        it.check(out)


def test_a_kernel_for_another_device_says_so():
    it = winner("tvm by head", "cpu")
    with pytest.raises(ValueError, match="W is on the CPU, and the kernel runs on a CUDA GPU"):
        Kernel(packages.read_package(changed(it, kind="cuda"), "it"))(*it.inputs)
    with pytest.raises(RuntimeError, match="built for riscv64, which this CPU can't run"):
        Kernel(packages.read_package(changed(it, arch="riscv64"), "it"))(*it.inputs)


def changed(it, **device):
    signature = json.loads(it.files["signature.json"])
    signature["device"] |= device
    return it.files | {"signature.json": json.dumps(signature).encode()}


def test_a_damaged_package_is_named_and_never_run(tmp_path):
    files = winner("tvm by head", "cpu").files
    later = files["signature.json"].replace(b'"format_version": ', b'"format_version": 1')
    needed = "signature.json", "launch.json", "tables.npz", "masks.npz"
    broken = [(files | {name: files[name][:60]}, "is damaged") for name in needed]
    broken += [
        ({k: v for k, v in files.items() if k != n}, f"lacks {n}")
        for n in ("kernel.so", *needed[1:])
    ]
    broken.append((files | {"signature.json": later}, "needs a later kernelsweep"))
    for number, (content, message) in enumerate(broken):
        write_files(tmp_path / str(number), content)
        with pytest.raises(ValueError, match=message):
            orchestrator.load(tmp_path / str(number))


def test_a_package_of_format_1_still_runs():
    kernel = orchestrator.load(Path(__file__).with_name("v1"))
    w, i = np.random.default_rng(0).standard_normal((2, 1, 8, 4), dtype=np.float32)
    assert (kernel.mask == np.tri(8)).all()
    if support.cpu().arch.startswith("x86-64"):
        np.testing.assert_allclose(kernel.to_dense(kernel(w, i)), np.tril(w @ i.mT), atol=1e-5)


def test_an_interpreted_kernel_runs_only_in_the_interpreter():
    files = support.with_triton(support.cpu(), packages.interpreted)
    with pytest.raises(RuntimeError, match="starts with TRITON_INTERPRET=1"):
        Kernel(packages.read_package(files, "it"))(np.zeros(1), np.zeros(1))


@given(st.lists(st.tuples(st.lists(st.integers(0, 90), min_size=1, max_size=3), st.booleans())))
def test_splitting_a_workspace_keeps_what_overlaps_and_parts_the_rest(wanted):
    program, set_up = Program(), []
    for number, (sizes, once) in enumerate(wanted):
        parts = [
            (at, size) for at, size in zip(np.cumsum([0, *sizes]), sizes, strict=False) if size
        ]
        program.reserve(f"b{number}", sum(sizes), 4, parts)
        set_up += [f"b{number}"] * once
    spans = program.spans
    places, totals = buffers._split(Manifest(setup=(Launch("k", tuple(set_up)),), workspace=spans))
    for a in (name for name in spans if spans[name].size):
        assert places[a].offset + spans[a].size <= totals[places[a].base]
        assert (places[a].base == buffers.PREPARED) == (a.partition(".")[0] in set_up)
        for b in (
            name for name in spans if spans[name].size and places[name].base == places[a].base
        ):
            gap = places[b].offset - places[a].offset
            if a.partition(".")[0] == b.partition(".")[0]:
                assert gap == spans[b].start - spans[a].start
            else:
                assert not -spans[b].size < gap < spans[a].size


@pytest.mark.hopper
def test_tensor_maps_follow_the_arrays_also_in_a_new_thread():
    it = winner("tvm clusters", "cuda")
    kernel, zeros = Kernel(it.package), [torch.zeros_like(array) for array in it.inputs]
    outs = [kernel(*zeros) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, *it.inputs, out=outs[0]).result()
    it.check(outs[0])
    it.check(kernel(*it.inputs))
    assert not outs[2].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "tvm static boxes",
        "template by head",
        "triton static",
        pytest.param("tvm clusters", marks=pytest.mark.hopper),
    ],
)
def test_it_runs_on_the_callers_stream_and_in_a_graph(name):
    it = winner(name, "cuda")
    kernel, stream = Kernel(it.package), torch.cuda.Stream()
    late = [torch.zeros_like(array) for array in it.inputs]
    kernel(*late)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # On any other stream, the kernel would read zeros.
        torch._foreach_copy_(late, it.inputs)
        out = kernel(*late)
    stream.synchronize()
    it.check(out)
    graph = torch.cuda.CUDAGraph()
    torch._foreach_zero_(late)
    with torch.cuda.graph(graph):
        out = kernel(*late)
    torch._foreach_copy_(late, it.inputs)
    graph.replay()
    it.check(out)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tvm by head", "template by head", "triton static"])
def test_a_kernel_that_is_collected_during_a_capture_leaves_it_whole(name):
    it, graph = winner(name, "cuda"), torch.cuda.CUDAGraph()
    kept, dropped = Kernel(it.package), Kernel(it.package)
    for kernel in (dropped, kept):
        kernel(*it.inputs)
    with torch.cuda.graph(graph):
        del dropped
        gc.collect()
        out = kept(*it.inputs)
    it.check(Kernel(it.package)(*it.inputs))
    graph.replay()
    it.check(out)


@pytest.mark.gpu
def test_cupy_gets_cupy_back_on_its_own_stream():
    cupy, it = pytest.importorskip("cupy"), winner("tvm by head", "cuda")
    kernel, arrays = Kernel(it.package), [cupy.from_dlpack(array) for array in it.inputs]
    kernel(*arrays)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late = [cupy.zeros_like(array) for array in arrays]
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)
        for target, array in zip(late, arrays, strict=True):
            target[...] = array
        out = kernel(*late)
        assert isinstance(kernel.to_dense(out), cupy.ndarray)
        stream.synchronize()
    assert isinstance(out, cupy.ndarray)
    it.check(torch.from_dlpack(out))
