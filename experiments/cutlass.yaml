# @package _global_
# Compares instances of CUTLASS's GEMM on a GPU. Run it in a checkout, with CUTLASS_DIR set to the
# folder that has include/cutlass.
defaults:
  - override /op: matmul
  - override /backend: template
  - override /tuning: full

device: cuda
heads: 1
seq_len: 4096
head_dim: 4096
backend:
  path: examples/instances/cutlass.cu.j2
  includes: ["${oc.env:CUTLASS_DIR}/include"]
  flags: [--expt-relaxed-constexpr]
  instances:
    - Gemm<GemmShape<128, 256, 32>, GemmShape<64, 64, 32>, 3>
    - Gemm<GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, 4>
    - Gemm<GemmShape<128, 128, 64>, GemmShape<64, 64, 64>, 3>
    - Gemm<GemmShape<64, 64, 64>, GemmShape<32, 32, 64>, 4>
