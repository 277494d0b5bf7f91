"""Cases of the dense ops, and torch in float64 as their oracle."""

import numpy as np
from hypothesis import strategies as st

from orchestrator.masks.patterns import Absent
from orchestrator.ops.gemm import Conv2d, Matmul
from orchestrator.ops.norm import Layernorm, Softmax
from orchestrator.ops.reference import TOLERANCE
from tests import support


def matmul(m, n, k, layout="NN", batch=2):
    return Matmul(batch=batch, heads=1, m=m, n=n, k=k, layout=layout)


def conv(channels, image, batch=2, **keys):
    sizes = dict(zip(("in_channels", "out_channels"), channels, strict=True))
    return Conv2d(batch=batch, **sizes, height=image[0], width=image[1], **keys)


MATMULS = {
    "NN, deep": matmul(40, 72, 1096, "NN"),
    "NT, one": matmul(1, 1, 1, "NT", batch=1),
    "TN, ragged": matmul(37, 131, 67, "TN", batch=3),
    "TT, whole": matmul(128, 64, 64, "TT"),
}
CONVS = {
    "3 x 3": conv((5, 14), (19, 21)),
    "strided, dilated": conv(
        (70, 6), (17, 40), kernel=[2, 5], stride=[1, 3], dilation=2, padding=[0, 3]
    ),
    "groups": conv((6, 12), (9, 8), groups=3),
}
ROWS = {
    "layernorm, ragged": Layernorm(shape=[3, 7, 1003]),
    "layernorm, two axes": Layernorm(shape=[5, 4, 16], axes=2, gamma=False, eps=0.5),
    "layernorm, stats": Layernorm(shape=[3, 5, 203], stats=True),
    "layernorm, long": Layernorm(shape=[70000], beta=False),
    "softmax, ragged": Softmax(shape=[2, 3, 5, 77]),
    "softmax, short": Softmax(shape=[300, 3]),
    "softmax, long": Softmax(shape=[2, 40008]),
}
CASES = MATMULS | CONVS | ROWS

_sides = st.integers(1, 40)
_pairs = st.lists(st.integers(1, 3), min_size=2, max_size=2)
_shapes = st.lists(st.integers(1, 9), min_size=2, max_size=4)
ops = st.one_of(
    st.builds(matmul, _sides, _sides, _sides, st.sampled_from(["NN", "NT", "TN", "TT"])),
    st.builds(Softmax, shape=_shapes),
    st.builds(
        Layernorm, shape=_shapes, axes=st.integers(1, 2), gamma=st.booleans(), beta=st.booleans()
    ),
    st.builds(
        conv,
        st.sampled_from([(2, 4), (6, 2)]),
        st.tuples(st.integers(7, 20), st.integers(7, 20)),
        kernel=_pairs,
        stride=_pairs,
        dilation=_pairs,
        padding=st.integers(0, 4),
        groups=st.integers(1, 2),
    ),
)


def oracle(op, *arrays):
    import torch

    x, *others = tensors = [torch.from_numpy(array) for array in arrays]
    if op.name == "matmul":
        a, b = ("ik", "ki")[op.layout[0] == "T"], ("kj", "jk")[op.layout[1] == "T"]
        out = torch.einsum(f"b{a},b{b}->bij", *tensors)
    elif op.name == "conv2d":
        keys = op.model_dump(include={"stride", "padding", "dilation", "groups"})
        out = torch.nn.functional.conv2d(*tensors, **keys)
    elif op.name == "layernorm":
        gamma, beta = others.pop(0) if op.gamma else None, others.pop(0) if op.beta else None
        out = torch.nn.functional.layer_norm(x, x.shape[-op.axes :], gamma, beta, op.eps)
    else:
        out = x.softmax(-1)
    return out.numpy().reshape(op.output_shape())


def agrees(op, device, dtype="float32", backend=None, **params):
    """It passes the check, and is right on values that would overflow a careless exponential."""
    problem = op.problem(Absent(), dtype)
    entry = support.runnable(problem, device, backend, **params)
    assert entry.backend.unsupported(problem, device) is None
    assert isinstance(checked := support.checked(problem, device, entry), float), checked
    scale = 60 if op.family == "rows" else 1
    *inputs, output = support.arrays_after_a_call(problem, device, entry, scale)
    expected = oracle(op, *inputs)
    assert np.linalg.norm(output - expected) <= TOLERANCE[dtype] * np.linalg.norm(expected)
