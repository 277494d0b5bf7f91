"""What Triton's own launcher would see to: the types of scalars, and room in tensor memory."""

import dataclasses
import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.triton.backend import Triton
from orchestrator.kernels.common.triton_recipe import Recipe
from orchestrator.masks.patterns import Absent
from orchestrator.ops.custom.op import Custom
from orchestrator.planning.planners import Tiles
from orchestrator.runtime import scalars
from orchestrator.runtime.build import Launch
from orchestrator.util.errors import StageError, Status, UsageError
from tests import support

TRITON = Triton(interpret=True)
# An annotation, a value, its type, and a test that it passes only in that type.
ANNOTATED = [
    ("tl.int1", 1, "u1", "{0}"),
    ("'bool'", False, "u1", "{0} == 0"),
    ("tl.int8", -128, "i8", "{0}.to(tl.int32) == -128"),
    ("tl.uint8", 200, "u8", "({0} + {0}).to(tl.int32) == 144"),
    ("tl.int16", -300, "i16", "{0}.to(tl.int32) == -300"),
    ("tl.uint16", 40000, "u16", "({0} + {0}).to(tl.int32) == 14464"),
    ("int", 1, "i32", "{0} == 1"),
    ("tl.uint32", 2**31 + 16, "u32", "({0} + {0}).to(tl.int64) == 32"),
    ("'tl.uint32'", 7.0, "u32", "({0} - 8).to(tl.int64) == 2**32 - 1"),
    ("tl.int64", 2**20, "i64", "{0} * {0} == 2**40"),
    ("tl.uint64", 2**64 - 1, "u64", "({0} >> 63) == 1"),
    ("tl.float16", 2049, "fp16", "{0}.to(tl.float32) == 2048"),
    ("tl.bfloat16", -257.0, "bf16", "{0}.to(tl.float32) == -256"),
    ("float", 2**24 + 1, "fp32", "{0} == 2**24"),
    ("tl.float64", 1 + 2**-40, "fp64", "({0} - 1) * 2.0**40 == 1"),
]
PRODUCT = """
import triton
import triton.language as tl

SPACE = {"N": [64, 256], "num_warps": [8], "num_stages": [1]}

@triton.jit
def kernel(A, B, O, N: tl.constexpr):
    i, j, k = tl.arange(0, 128)[:, None], tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, 16)
    top = tl.zeros((128, N), tl.float32)
    middle, bottom = top, top
    for first in range(0, 64, 16):
        a, b = A + i * 64 + first + k, tl.load(B + (first + k[:, None]) * 256 + j)
        top = tl.dot(tl.load(a), b, top)
        middle = tl.dot(tl.load(a + 128 * 64), b, middle)
        bottom = tl.dot(tl.load(a + 256 * 64), b, bottom)
    tl.store(O + i * 256 + j, top)
    tl.store(O + (i + 128) * 256 + j, middle)
    tl.store(O + (i + 256) * 256 + j, bottom)

shapes = lambda: {"A": (384, 64), "B": (64, 256), "O": (384, 256)}
grid = lambda N: 256 // N
reference = lambda A, B: A @ B
"""


def problem_of(path, text, dtype="float32"):
    path.write_text(text)
    op = Custom(path=str(path), seq_len=1, batch=1, heads=1, head_dim=1)
    return op.problem(Absent(), dtype)


def taking(folder, arguments):
    """A kernel that copies element i of X if its scalar i passes its test. The first is named O."""
    names = ["O", *(f"s{at}" for at in range(1, len(arguments)))]
    named = dict(zip(names, arguments, strict=True))
    parameters = (f"{name}: {own[0]}" if own[0] else name for name, own in named.items())
    lines = [
        "import triton\nimport triton.language as tl\n@triton.jit",
        f"def kernel(X, out, {', '.join(parameters)}):",
        *(
            f"    tl.store(out + {at}, tl.load(X + {at}), {own[-1].format(name)})"
            for at, (name, own) in enumerate(named.items())
        ),
        f"shapes = lambda: dict.fromkeys(['X', 'out'], ({len(names)},))",
        f"arguments = lambda: { {name: own[1] for name, own in named.items()} }",
        "grid = lambda: 1\nreference = lambda X: X",
    ]
    return problem_of(folder / "own.py", "\n".join(lines))


def failing(problem, device):
    entry = support.runnable(problem, device, TRITON)
    x, out = (array.ravel() for array in support.arrays_after_a_call(problem, device, entry))
    return [ANNOTATED[at] for at in range(len(x)) if x[at] != out[at]]


def test_a_kernel_computes_in_the_annotated_types(tmp_path, device):
    assert not support.with_triton(device, failing, taking(tmp_path, ANNOTATED), device)


def test_the_binary_takes_each_scalar_in_its_type(tmp_path):
    arguments = [*ANNOTATED, ("", 2**63, "u64", "{0} > 0")]
    build = support.runnable(taking(tmp_path, arguments), support.gpu_model("sm_90"), TRITON).build
    (launch,) = build.manifest.launches
    assert launch.args[:2] == ("X", "O")
    assert "O" not in launch.scalars
    kinds = [launch.scalars[name][0] for name in launch.args[2:-2]]
    assert kinds == [kind for _, _, kind, _ in arguments]
    ptx = build.files["kernel.ptx"].decode()
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*_param_\d+(?:\[(\d+)\])?", ptx)
    sizes = [int(width) * int(count or 1) for width, count in declared[2:-2]]
    assert sizes == [max(8, int(re.sub(r"\D", "", kind))) for kind in kinds]


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        ("tl.uint32", -1, "as u32, and it is -1: it should be a whole number from 0 to 4294967295"),
        ("tl.int8", 128, "from -128 to 127"),
        ("tl.int32", 2.5, "it should be a whole number"),
        ("tl.int1", 2, "from 0 to 1"),
        ("", 2**64, "as u64"),
        ("", -(2**63) - 1, "as i64"),
        ("tl.float16", 1e6, "too large"),
        ("tl.float32", "one", "it should be a number"),
        ("tl.float8e5", 1.0, "should be one of u1, i8"),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_refused(tmp_path, annotation, value, message):
    problem = taking(tmp_path, [(annotation, value, "{0} > 0")])
    with pytest.raises(UsageError, match=f"own.py: kernel takes O .*{re.escape(message)}"):
        TRITON.unsupported(problem, support.cpu())


@given(st.sampled_from(scalars.TYPES), st.floats(allow_nan=False) | st.integers(-(2**63), 2**64))
def test_a_stored_scalar_has_the_bytes_of_torch_s_tensor(kind, given):
    import torch

    try:
        value = scalars.converted(kind, given)
    except ValueError:
        return
    launch = Launch("kernel", ("s",), scalars=json.loads(json.dumps({"s": (kind, repr(value))})))
    prefix, width = re.fullmatch(r"(\D+)(\d+)", kind).groups()
    long = {"u": "uint", "i": "int", "fp": "float", "bf": "bfloat"}[prefix] + width
    dtype = torch.bool if kind == "u1" else getattr(torch, long)
    slot = bytearray(launch.slot("s").to_bytes(8, "little"))
    assert not any(slot[dtype.itemsize :])
    found = torch.frombuffer(slot, dtype=dtype)[0].item()
    if not dtype.is_floating_point:
        assert found == value
    elif abs(value) <= torch.finfo(dtype).max:
        limits = torch.finfo(dtype)
        assert math.isclose(found, value, rel_tol=limits.eps, abs_tol=limits.tiny)


def test_a_recipe_from_before_the_types_opens():
    stored = dataclasses.asdict(Recipe("kernel", (1, 1, 1), scalars={"n": 3}))
    del stored["types"]
    assert Recipe(**stored).scalars == {"n": 3}


def test_a_kernel_that_outgrows_tensor_memory_is_found_before_the_device(tmp_path):
    problem, device = (
        problem_of(tmp_path / "own.py", PRODUCT, "float16"),
        support.gpu_model("sm_100"),
    )
    fits, outgrows = TRITON.space(problem, device, Tiles())
    assert b"tcgen05" in support.runnable(problem, device, TRITON, **fits).build.files["kernel.ptx"]
    with pytest.raises(StageError, match="columns of tensor memory, and sm_100 has 512") as raised:
        support.runnable(problem, device, TRITON, **outgrows)
    assert raised.value.failure.status is Status.UNSUPPORTED
