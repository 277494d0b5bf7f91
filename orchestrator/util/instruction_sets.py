"""Keeps a shell's variables from holding a library below the device's best instruction set."""

from collections.abc import MutableMapping

# A library reads its own as it loads. Without it, the library asks the device.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "BLIS_ARCH_TYPE",
    "BLIS_MODEL_TYPE",
    "CUDA_FORCE_PTX_JIT",
    "DISABLE_MMA_V3",
    "DISABLE_MMA_V5",
    "DNNL_CPU_ISA_HINTS",
    "DNNL_MAX_CPU_ISA",
    "FBGEMM_ENABLE_INSTRUCTIONS",
    "MKL_CBWR",
    "MKL_DEBUG_CPU_TYPE",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKLDNN_MAX_CPU_ISA",
    "NPY_DISABLE_CPU_FEATURES",
    "NPY_ENABLE_CPU_FEATURES",
    "ONEDNN_CPU_ISA_HINTS",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "TRITON_OVERRIDE_ARCH",
)


def lift_limits(environment: MutableMapping[str, str]) -> None:
    for name in _VARIABLES:
        environment.pop(name, None)
