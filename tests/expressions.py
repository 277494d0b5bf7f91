"""Expressions for the tests, and a program around an exported kernel."""

import subprocess
from pathlib import Path

import numpy as np

from orchestrator.masks.patterns import Absent
from orchestrator.ops.expr import Expr

EXAMPLE = Path(__file__).parents[1] / "examples" / "conv_transpose.py"
PRODUCT = """\
k = te.reduce_axis((0, A.shape[1]))
C = te.compute((A.shape[0], B.shape[1]), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))
"""
FACTORS = {"A": [32, 48], "B": [48, 64]}


def expr(text=None, inputs=None, **keys):
    sizes = {"seq_len": 24, "batch": 1, "heads": 2, "head_dim": 8}
    return Expr(**sizes | {"text": text, "inputs": inputs or {}} | keys)


def problem(text=None, inputs=None, dtype="float32", **keys):
    return expr(text, inputs, **keys).problem(Absent(), dtype)


def through_nvcc(folder, files, arch, name="expr"):
    """Builds kernel.cu and launch.cu alone. Returns a call on torch tensors, the output last."""
    import ctypes

    for file in ("kernel.cu", "launch.cu"):
        (folder / file).write_bytes(files[file])
    flags = [f"-arch={arch}", "-shared", "-Xcompiler=-fPIC"]
    done = subprocess.run(
        ["nvcc", *flags, "launch.cu", "-o", "it.so"], cwd=folder, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    library = ctypes.CDLL(str(folder / "it.so"))

    def call(*tensors):
        import torch

        size = getattr(library, f"{name}_workspace_bytes")()
        workspace = torch.full((size + 1,), 255, dtype=torch.uint8, device="cuda")
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (*tensors, workspace))
        torch.cuda.synchronize()
        assert getattr(library, f"{name}_launch")(*pointers, None) == 0
        torch.cuda.synchronize()

    return call


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
