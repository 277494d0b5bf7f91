"""Exports are built by their own Makefiles, and run against the reference."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.cli import export as command
from orchestrator.export.folder import export_files
from orchestrator.runtime.kernel import Kernel
from orchestrator.util.errors import UsageError
from orchestrator.util.files import write_files
from tests import expressions, packages
from tests.packages import ON_DEVICES, run, winner

# The Python of an environment that has TensorFlow. It doesn't fit into ours.
TENSORFLOW = os.environ.get("KERNELSWEEP_TENSORFLOW")
with_tensorflow = pytest.mark.skipif(not TENSORFLOW, reason="KERNELSWEEP_TENSORFLOW is not set")
with_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
IN_TENSORFLOW = """
import sys, numpy as np, tensorflow as tf
import example, it

w, i = (np.fromfile(f"{n}.bin", "f").reshape(x.shape) for n, x in enumerate(example.inputs))
free = tf.TensorSpec([None] * 3)
traced = tf.function(it.run).get_concrete_function(free, free)
out = traced(w, i)
assert traced.output_shapes == out.shape
for call in (it.run, traced, tf.function(it.run)):
    try:
        call(tf.constant(w), tf.constant(i[:, 1:]))
        sys.exit("it took a wrong shape")
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        assert "I should have the shape" in str(error), error
np.testing.assert_array_equal(it.run_prepared(it.prepare(w), w, i), out)
out.numpy().tofile("2.bin")
np.save("dense.npy", it.to_dense(out))
"""


def imported(folder, name):
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules[name] = module
    return module


@pytest.mark.parametrize(("name", "kind"), ON_DEVICES)
def test_c_passes_the_check_wherever_its_folder_lies(tmp_path, name, kind):
    it = winner(name, kind)
    folder = it.exported(tmp_path / "built", "c").rename(tmp_path / "moved away")
    it.through_files(folder, "./example")
    assert run("./example", cwd=folder).count("it: the norm of ") == len(it.problem.outputs)
    assert str(packages.ROOT) not in (folder / "Makefile").read_text()
    if kind == "cuda" and "template" not in name:
        run("make", "cubins", cwd=folder)
        run("make", cwd=folder)
        it.through_files(folder, "./example")


def test_c_refuses_what_would_crash_and_two_exports_share_a_program(tmp_path):
    for name in ("one", "two"):
        winner("tvm by head", "cpu").exported(tmp_path / name, "c", name, f"lib{name}.so")
    (tmp_path / "main.c").write_text("""
#include <complex.h>
#include <stdio.h>
#include "one/one.h"
#include "two/two.h"
_Alignas(64) static float in[ONE_IN_I_BYTES], out[ONE_OUT_BYTES];
int main(void) {
  if (one_run(in, in + 1, out, in)) puts(one_error());
  if (two_run(in, in, NULL, in)) puts(two_error());
  printf("%d %d\\n", one_blocks[ONE_BLOCKS - 1][0], two_run(in, in, out, out + ONE_OUT_BYTES / 4));
}""")
    run(
        "cc",
        "-std=c11",
        "-Wall",
        "-Werror",
        "main.c",
        "one/libone.so",
        "two/libtwo.so",
        cwd=tmp_path,
    )
    said = run("./a.out", cwd=tmp_path)
    assert said.splitlines() == ["I: it is not aligned to 64 bytes", "out: it is NULL", "1 0"]


@with_nvcc
@pytest.mark.parametrize("name", ["triton own", "tvm static boxes", "tvm clusters"])
def test_a_gpus_export_builds_without_one(tmp_path, name):
    folder = winner(name, "sm_90").exported(tmp_path, "c")
    measured = (folder / "libit.so").read_bytes()
    assert all(cubin.read_bytes() in measured for cubin in folder.rglob("*.cubin"))
    if name == "triton own":
        source = (folder / "it.cpp").read_text()
        assert "0x400000000u,  // far" in source
        assert "0xbfc00000u,  // scale" in source
        assert "dim3(8, 1, 1)" in source


@pytest.mark.hopper
def test_a_thread_without_a_context_can_encode_tensor_maps(tmp_path):
    torch, it = pytest.importorskip("torch"), winner("tvm clusters", "cuda")
    library = ctypes.CDLL(str(it.exported(tmp_path, "c") / "libit.so"))
    outs = torch.zeros((2, *it.package.signature.output.shape), dtype=torch.float16, device="cuda")
    for out in outs:  # The first call loads the kernel, which gives its thread a context.
        pointers = [ctypes.c_void_p(array.data_ptr()) for array in (*it.inputs, out)]
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(library.it_run, *pointers, None, None).result() == 0
        torch.cuda.synchronize()
        it.check(out)


TORCH_CASES = "tvm by head", "tvm static boxes", "template by head", "triton static", "triton own"
TORCH_CASES += ("tvm clusters",)


@pytest.mark.parametrize(("name", "kind"), [c for c in ON_DEVICES if c.values[0] in TORCH_CASES])
def test_torch_passes_the_check_eagerly_compiled_and_captured(tmp_path, name, kind):
    torch, it = pytest.importorskip("torch"), winner(name, kind)
    module = f"{name.replace(' ', '_')}_{kind}"
    op = imported(it.exported(tmp_path, "torch", module), module)
    inputs = [torch.as_tensor(array) for array in it.inputs]

    def check(out):
        it.check(out.numpy() if kind == "cpu" else out)

    if kind == "cuda":  # Its very first call is captured.
        graph, held = torch.cuda.CUDAGraph(), [torch.zeros_like(tensor) for tensor in inputs]
        with torch.cuda.graph(graph):
            out = op.run(*held)
        torch._foreach_copy_(held, inputs)
        graph.replay()
        check(out)
    check(out := getattr(torch.ops.kernelsweep, module)(*(x.mT.contiguous().mT for x in inputs)))
    dense = Kernel(it.package).to_dense(out)
    assert torch.equal(op.to_dense(out), dense)
    if "static" in name:
        check(op.run_prepared(op.prepare(inputs[0]), *inputs))
        layer = torch.compile(
            lambda w, i: op.run_prepared(op.prepare(w), w, i), backend="aot_eager"
        )
        check(layer(torch.nn.Parameter(inputs[0]), inputs[1]).detach())
    # Inductor takes half a minute to start on a CPU. The example has it.
    how = {"mode": "reduce-overhead"} if kind == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(lambda *xs: -op.run(xs[0] * 1, *xs[1:]), fullgraph=True, **how)
    for _ in range(3):
        check(-compiled(*inputs))
    torch.library.opcheck(op.run, tuple(inputs), test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(ValueError, match="should have the shape"):
        op.run(inputs[0][1:], *inputs[1:])
    with pytest.raises(TypeError, match=r"should be torch.float\d\d, and is torch.float64"):
        op.run(inputs[0].double(), *inputs[1:])


def test_torch_updates_an_input_in_place_and_tensorflow_says_that_it_cannot(tmp_path, torch):
    it = winner("tvm update", "cpu")
    op = imported(it.exported(tmp_path, "torch", "scatter"), "scatter")
    for call in (
        op.run,
        torch.compile(lambda *xs: op.run(*xs), fullgraph=True, backend="aot_eager"),
    ):
        rows, index, totals = map(torch.as_tensor, it.inputs)
        counts = call(rows, index, totals := totals.mT.contiguous().mT)
        it.check((totals.numpy(), counts.numpy()))
    with pytest.raises(UsageError, match="the kernel updates totals"):
        export_files(it.package, "tensorflow", "it")


def scaling(factor, columns):
    text = f"te.compute((4, {columns}), lambda i, j: x[i, j % 8] * {factor})"
    return packages.packed(
        expressions.problem(text, {"x": [4, 8]}, "float32"), packages.support.cpu(), packages.Tvm()
    )


@pytest.fixture(scope="module")
def namesakes(tmp_path_factory):
    """Three exports with one name and one input. The last has another shape of output."""
    its = scaling(2, 8), scaling(3, 8), scaling(2, 16)
    return [it.exported(tmp_path_factory.mktemp("namesake"), "torch", "same") for it in its]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    type(torch.ops.kernelsweep).exports.clear()
    torch.compiler.reset()


def test_torch_keeps_exports_of_one_name_apart(namesakes, torch, tmp_path):
    x = torch.arange(32.0).view(4, 8)
    double = imported(namesakes[0], "same")
    copy = imported(shutil.copytree(namesakes[0], tmp_path / "copy"), "same")
    assert torch.equal(torch.ops.kernelsweep.same.default(x), 2 * x)
    triple, wide = (imported(folder, "same") for folder in namesakes[1:])

    def all_of(x):
        return torch.cat([double.run(x), copy.run(x), triple.run(x), wide.run(x)], 1)

    for call in (all_of, torch.compile(all_of, fullgraph=True, backend="aot_eager")):
        assert torch.equal(call(x), torch.cat([2 * x, 2 * x, 3 * x, 2 * x, 2 * x], 1))
    with pytest.raises(AttributeError, match=f"could be any of .* from {namesakes[2]}"):
        torch.ops.kernelsweep.same(x)


def test_torch_follows_a_new_export_in_the_same_folder(namesakes, torch, tmp_path):
    """torch.compile's caches go by the graph, so each export must give it another."""
    x, graphs = torch.ones(4, 8), set()

    def recording(graph, _):
        graphs.add(graph.code)
        return graph

    for folder, (factor, columns) in zip(namesakes, [(2, 8), (3, 8), (2, 16)], strict=True):
        shutil.copy(folder / "same.py", tmp_path)
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        with pytest.raises(ImportError, match=r"build it first|built from another export"):
            imported(tmp_path, "same")
        shutil.copy(folder / "libsame.so", tmp_path / "new").replace(tmp_path / "libsame.so")
        imported(tmp_path, "same")
        torch.compiler.reset()
        plain = torch.compile(lambda x: torch.ops.kernelsweep.same(x), backend=recording)
        assert torch.equal(plain(x), torch.full((4, columns), factor))
    assert len(graphs) == 3


def test_torch_keeps_an_edited_copy_apart(namesakes, torch, tmp_path):
    edited = shutil.copytree(namesakes[0], tmp_path / "edited")
    shutil.copy(namesakes[1] / "kernel0.s", edited)
    run("make", cwd=edited)
    ops = [imported(folder, "same") for folder in (namesakes[0], edited)]
    assert [op.run(torch.ones(4, 8)).mean() for op in ops] == [2, 3]


def test_torch_takes_a_parameter_and_refuses_its_gradient(namesakes, torch):
    op, weight = imported(namesakes[0], "same"), torch.nn.Parameter(torch.ones(4, 8))
    for call in (op.run, torch.compile(lambda x: op.run(x), fullgraph=True, backend="aot_eager")):
        out = call(weight)
        assert torch.equal(out, 2 * weight)
        with pytest.raises(RuntimeError, match="same has no backward pass"):
            out.sum().backward()


def test_an_export_has_one_identity_wherever_it_is_made():
    it = winner("tvm by head", "cpu")
    again = packages.read_package(dict(reversed(it.files.items())), "elsewhere")
    assert export_files(it.package, "torch", "it") == export_files(again, "torch", "it")


@with_nvcc
def test_the_readme_names_the_cuda_that_builds_tritons_ptx(tmp_path):
    write_files(tmp_path, export_files(winner("triton own", "sm_90").package, "c", "it"))
    readme, said = (tmp_path / "README.md").read_text(), run("nvcc", "--version", cwd=tmp_path)
    *_, needed, installed = (
        tuple(map(int, version))
        for version in re.findall(r"(?:of CUDA|release) (\d+)\.(\d+)", readme + said)
    )
    made = subprocess.run(["make", "cubins"], cwd=tmp_path, capture_output=True)
    assert (made.returncode == 0) == (installed >= needed)
    assert "driver 580" in readme


@pytest.mark.gpu
def test_torchs_example_runs(tmp_path):
    folder = winner("triton attention", "cuda").exported(tmp_path, "torch")
    assert run(sys.executable, "example.py", cwd=folder).count("the same") == 2


@with_tensorflow
def test_tensorflow_passes_the_check_in_its_own_environment(tmp_path):
    import numpy as np

    case = packages.products.Case(
        (40, 50, 32),
        (16, 8, 16),
        packages.products.SOME,
        o=packages.products.HEADS,
        options={"static_w": True},
    )
    it = packages.packed(case.problem(), packages.support.cpu(), packages.Tvm(), "cubes")
    folder = it.exported(tmp_path, "tensorflow", "it", f"PYTHON={TENSORFLOW}")
    assert "tf.function: the same" in it.through_files(folder, TENSORFLOW, "-c", IN_TENSORFLOW)
    np.testing.assert_allclose(np.load(folder / "dense.npy"), case.reference(*it.inputs), atol=2e-4)


@with_tensorflow
@with_nvcc
def test_tensorflows_gpu_op_builds(tmp_path):
    folder = winner("triton static", "sm_90").exported(
        tmp_path, "tensorflow", "it", f"PYTHON={TENSORFLOW}"
    )
    needs = subprocess.run(
        ["nm", "-DCu", folder / "it_op.so"], capture_output=True, text=True
    ).stdout
    assert "it_run_prepared" in needs
    assert "DEVICE_GPU" in needs


def test_the_command_names_its_folder_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "k", winner("tvm conv2d", "cpu").files)
    command.main(["k", "--to", "c"])
    assert "make -C conv2d_c run" in capsys.readouterr().out
    (tmp_path / "conv2d_c/conv2d.cpp").write_text("edited")
    for arguments, message in [
        ([], "conv2d_c has files already"),
        (["--name", "a-b"], "should be lower-case"),
        (["--name", "torch"], "should be lower-case"),
        (["-o", "/dev/null/x"], "cannot make the folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            command.main(["k", "--to", "c", *arguments])
    assert (tmp_path / "conv2d_c/conv2d.cpp").read_text() == "edited"
    command.main(["conv2d_c/kernel", "--to", "c", "--force"])
    assert "conv2d_run" in (tmp_path / "conv2d_c/conv2d.cpp").read_text()
    assert [command._usual_name(op) for op in ("My-Norm.py", "2d.py", "random.py")] == [
        "my_norm",
        "op_2d",
        "op_random",
    ]
