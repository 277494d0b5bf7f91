"""The builds of TVM's kernel that merges results."""

from fractions import Fraction

from orchestrator.kernels.attention import arguments
from orchestrator.kernels.attention.call import Combine, KernelType, Part
from orchestrator.kernels.attention.tvm_combine_kernel import THREADS, combine, threads_of_a_row
from orchestrator.kernels.common.program import for_any_size


def combine_for(part: Part, kind: KernelType, by_table: bool, on_gpu: bool) -> Combine:
    types = arguments.combine_parameters(kind.dtype, kind.options, part == "attention", by_table)
    constants = {"on_gpu": on_gpu, "is_scaled": on_gpu or kind.options.changes_scores}
    kernel = for_any_size(combine, "combine", types, None, head_dim=kind.head_dim, **constants)
    return Combine(
        kernel, Fraction(THREADS, threads_of_a_row(kind.head_dim, by_table) if on_gpu else THREADS)
    )
