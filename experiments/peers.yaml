# @package _global_
# Our Triton kernels beside torch's sparse routines, each with its short list. This needs a GPU.
# The window reaches 256 tokens, and attention's random mask has the diagonal too.
seq_len: 4096
heads: 32
device: cuda

defaults:
  - override /plan: tiles
  - override /tuning: partial

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: triton,torch
    grids:
      - {op: sddmm, mask: "stride,fixed,random", block: "16,32,64"}
      - {op: sddmm, mask: window, block: 16, mask.local: 17}
      - {op: sddmm, mask: window, block: 32, mask.local: 9}
      - {op: sddmm, mask: window, block: 64, mask.local: 5}
      - {op: attention, mask: "stride,fixed", block: "16,64"}
      - {op: attention, mask: window, block: 16, mask.local: 17}
      - {op: attention, mask: window, block: 64, mask.local: 5}
      - {op: attention, mask: union, block: "16,64", mask.a.local: 1}
      - op: spmm
        mask: random
        block: 16,32,64,128
        mask.sparsity: 0.5,0.75,0.9
        heads: 1
        head_dim: 4096
