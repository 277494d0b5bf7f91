"""Keeps a shell's variables from holding a library below the device's best instruction set."""

from collections.abc import MutableMapping

# A library reads its own as it loads. Without it, the library asks the device.
_VARIABLES = {
    "BLIS": ("BLIS_ARCH_TYPE", "BLIS_MODEL_TYPE"),
    "CUDA": ("CUDA_FORCE_PTX_JIT",),
    "MKL": ("MKL_CBWR", "MKL_DEBUG_CPU_TYPE", "MKL_ENABLE_INSTRUCTIONS"),
    "NumPy": ("NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES", "OPENBLAS_CORETYPE"),
    "oneDNN": ("ONEDNN_CPU_ISA_HINTS", "ONEDNN_MAX_CPU_ISA"),
    "older oneDNN": ("DNNL_CPU_ISA_HINTS", "DNNL_MAX_CPU_ISA", "MKLDNN_MAX_CPU_ISA"),
    "torch": ("ATEN_CPU_CAPABILITY", "FBGEMM_ENABLE_INSTRUCTIONS"),
    "Triton": ("DISABLE_MMA_V3", "DISABLE_MMA_V5", "TRITON_OVERRIDE_ARCH"),
}


def lift_limits(environment: MutableMapping[str, str]) -> None:
    for name in (name for names in _VARIABLES.values() for name in names):
        environment.pop(name, None)
