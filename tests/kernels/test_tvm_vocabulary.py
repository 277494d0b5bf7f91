"""What TVM's kernels are made of: it computes as Python does, and refuses what would mislead."""

import importlib
import operator
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    TraceError,
    Variable,
    allocate,
    break_loop,
    let,
    otherwise,
    select,
    serial,
    trace,
    unroll,
    when,
)
from orchestrator.kernels.common.program import one_kernel
from orchestrator.kernels.common.shared_memory import SwizzledTile, shared_memory
from orchestrator.kernels.common.tvm_recipe import BufferType, recipe_for
from orchestrator.kernels.gemm import tvm_hopper_kernel
from orchestrator.kernels.gemm.tvm_factors import Matrices
from orchestrator.measure import harness
from orchestrator.planning.planners import Tiles
from orchestrator.util.imports import with_tvm
from tests import support
from tests.e2e import manual
from tests.e2e.project import ROOT


def called(kernel, arrays, **constants):
    """The arrays after a call on this CPU."""
    backend, device = Tvm(), support.cpu()
    operands = {name: (array.size, array.dtype.name) for name, array in arrays.items()}
    recipe = recipe_for(kernel, "it", operands, {}, **constants)
    written = one_kernel(Tiles(), recipe.source, {}, recipe)
    build = backend.compile(backend._candidate(written, device.arch))
    host = harness.open_bench(device, support.QUICK).host
    buffers = {name: host.upload(array) for name, array in arrays.items()}
    backend.prepare(build, None, device, buffers)()
    return buffers


def script(kernel):
    with_tvm("tvm")
    return trace(kernel, "it", {"x": BufferType((8,), "int32")}).script()


BOTH_WAYS = "add", "sub", "mul", "and_", "or_", "xor", "lt", "le", "gt", "ge", "eq", "ne"


def formula(seed, x, y, choose):
    """The same random formula of Python's integers, or of a kernel's."""
    draw = random.Random(seed)
    for _ in range(4):
        name, number = draw.choice([*BOTH_WAYS, "floordiv", "mod", "rshift"]), draw.randint(1, 5)
        pair = draw.choice([(x, y), (number, x), (x, number)]) if name in BOTH_WAYS else (x, number)
        x = getattr(operator, name)(*pair)
        x = choose(x, y, number) if name in BOTH_WAYS[6:] else x
    return x


def formulas(x, y, out):
    for i in serial(len(x)):
        for seed in range(len(out) // len(x)):
            out[seed * len(x) + i] = formula(seed, x[i], y[i], select)


def test_integers_compute_as_pythons_do():
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 50), dtype=np.int32)
    out = called(formulas, {"x": x, "y": y, "out": np.zeros(80 * 50, np.int32)})["out"]
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    choose = lambda test, a, b: a if test else b  # noqa: E731
    assert out.tolist() == [formula(seed, *p, choose) for seed in range(80) for p in pairs]


def branches(x, out):
    total = Variable("int32", 0)
    for i in serial(len(x)):
        with when(x[i] == 99):
            break_loop()
        with when(x[i] > 0), when(x[i] % 2 == 0):
            total.set(total + 100)
        with otherwise():  # It belongs to the outer branch.
            kept = let(x[i])
            x[i] = 0
            total.set(total + kept)
        with when(True):
            out[i] = total


def test_branches_and_loops_run_as_they_read():
    x = np.array([1, 2, -3, 4, 99, 6], np.int32)
    after = called(branches, {"x": x, "out": np.full(6, -1, np.int32)})
    assert after["out"].tolist() == [0, 100, 97, 197, -1, -1]
    assert after["x"].tolist() == [1, 2, 0, 4, 99, 6]


def test_the_kernel_of_the_docs_sums_its_rows(tmp_path, monkeypatch):
    (step,) = (s for s in manual.steps(ROOT / "docs/kernels.md") if s.language == "python")
    (tmp_path / "documented.py").write_text(step.text)
    monkeypatch.syspath_prepend(tmp_path)
    kernel, x = importlib.import_module("documented").row_sums, np.arange(-9, 6, dtype="f")
    after = called(kernel, {"X": x, "O": np.ones(3, "f")}, m=3, n=5, clip=True)
    assert after["O"].tolist() == [0, 0, 15]


def python_if(x):
    if x[0] == 0:
        x[1] = 1


def python_and(x):
    with when(x[0] > 0 and x[1] > 0):
        x[2] = 1


def python_min(x):
    x[0] = min(x[1], 4)


def python_for(x):
    for value in x:
        x[0] = value


def python_break(x):
    loop = serial(8)
    for i in loop:
        x[i] = 1
        break


def python_return(x):
    for i in serial(8):
        x[i] = 1
        return


def swap(x):
    x[0], x[1] = x[1], x[0]


def load_before_a_loop(x):
    first = x[0]
    for i in serial(8):
        x[i] = first + 1


def variable_read_early(x):
    count = Variable("int32", 0)
    next_count = count + 1
    count.set(5)
    x[0] = next_count


def sum_in_a_name(x):
    total = let(0)
    for _ in unroll(8):
        total = total + 1
    x[0] = total


def name_set_in_a_branch(x):
    value = let(x[0])
    with when(value < 0):
        value = 0 - value
    x[1] = value


def variable_rebound(x):
    count = Variable("int32", 0)
    count += 1


def late_otherwise(x):
    with when(x[0] > 0):
        x[1] = 1
    x[2] = 1
    with otherwise():
        x[1] = 2


def float_among_integers(x):
    x[0] = x[1] * 0.5


@pytest.mark.parametrize(
    ("kernel", "advice"),
    [
        (python_if, "`when`"),
        (python_and, "`&`"),
        (python_min, "can't test"),
        (python_for, "`serial`"),
        (python_break, "`break_loop`"),
        (python_return, "`break_loop`"),
        (swap, "`let`"),
        (load_before_a_loop, "`let`"),
        (variable_read_early, "`let`"),
        (sum_in_a_name, "Variable"),
        (name_set_in_a_branch, "Variable"),
        (variable_rebound, "Variable.set"),
        (late_otherwise, "right after"),
        (float_among_integers, "`to`"),
    ],
)
def test_python_that_would_mislead_is_refused_and_the_next_kernel_is_not_harmed(kernel, advice):
    with pytest.raises(TraceError, match=advice):
        script(kernel)
    assert "x[3] = 7" in script(lambda x: x.__setitem__(3, 7))


def test_a_helper_keeps_its_instructions_and_returns_only_from_itself():
    def helper():
        cuda.ptx("cp.async.commit_group")
        return 4

    def kernel(x):
        block, thread, _ = cuda.launch(1, 32)
        offset = let(block + thread * helper())
        x[offset] = 1

    text = script(kernel)
    assert re.search(r"commit_group.*\n.*offset.* = block \+ thread \* 4\n.*x\[offset\] = 1", text)


def test_only_the_vocabulary_touches_tvm_and_no_kernel_is_a_template():
    kernels = ROOT / "orchestrator/kernels"
    direct = re.compile(r"\bT\.|import tvm$|from tvm|\.tvm\b(?!.* import )", re.M)
    assert not [p for p in kernels.glob("[!c]*/tvm_*.py") if direct.search(p.read_text())]
    assert not list(kernels.rglob("*.py.j2"))


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=4))
def test_regions_of_shared_memory_are_aligned_and_apart(sizes):
    regions = []
    text = script(lambda x: regions.extend(shared_memory(cuda.launch(1, 32), *sizes)))
    ends = [region.start + size for region, size in zip(regions, sizes, strict=True)]
    assert all(region.start * 16 % 1024 == 0 for region in regions)
    assert all(end <= region.start for end, region in zip(ends, regions[1:], strict=False))
    assert re.search(rf"dyn_smem_bytes\W+{ends[-1] * 16}\b", text)
    assert "align=1024" in text


@pytest.mark.parametrize("width", [4, 8])
def test_a_swizzle_uses_each_place_once_and_eight_lines_share_no_bank(width):
    tile = SwizzledTile(None, 32, width)
    places = np.vectorize(tile.place)(*np.mgrid[:32, :width, :2])
    assert sorted(places.ravel()) == list(range(places.size))
    assert (np.sort(places.reshape(4, 8, -1) % 8, axis=1) == np.arange(8)[:, None]).all()


def count_tiles(*, configs, **counts):
    for c, count in zip(configs, counts.values(), strict=True):
        down = -(-c.a.lines // (c.tile_rows * c.cluster)) * c.cluster
        across = -(-c.b.lines // c.tile_cols)
        for block in serial(c.clusters * c.cluster):
            for matrix, top, left in tvm_hopper_kernel._tiles(c, block, block % c.cluster):
                count[(matrix * down + top // c.tile_rows) * across + left // c.tile_cols] += 1


def test_the_thread_blocks_of_hoppers_matmul_take_each_tile_once():
    draw, configs, counts = random.Random(0), [], {}
    for index in range(12):
        m, n, matrices = draw.randint(1, 7000), draw.randint(1, 900), draw.randint(1, 3)
        rows, cols, cluster = draw.choice([64, 128]), draw.choice([128, 256]), draw.choice([1, 2])
        factors = Matrices(m, 8, True), Matrices(n, 8, True)
        sizes = matrices, rows, cols, 2, cluster, draw.randint(1, 70), 1
        configs.append(tvm_hopper_kernel.Config(*factors, *sizes))
        tiles = matrices * -(-m // (rows * cluster)) * cluster * -(-n // cols)
        counts[f"count{index}"] = np.zeros(tiles, np.int32)
    assert all((c == 1).all() for c in called(count_tiles, counts, configs=configs).values())


def large_buffer(x, out, *, size):
    own = allocate("float32", size // 1024, 1024)
    own[x[0].to("int64"), 1023] = 3
    out[0] = own[x[1].to("int64"), 1023]


@pytest.mark.parametrize("size", [2**29, 2**30, 2**31 + 1024])
def test_a_kernels_own_buffer_may_have_over_two_to_the_31_bytes(size):
    """Pages that nobody touches take no memory."""
    if size * 4 > support.psutil.virtual_memory().available:
        pytest.skip("the system may refuse so much")
    last = np.full(2, size // 1024 - 1, np.int32)
    assert called(large_buffer, {"x": last, "out": np.zeros(1, "f")}, size=size)["out"] == 3
