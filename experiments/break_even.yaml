# @package _global_
# From which sparsity does SpMM beat cuBLAS? Our Triton kernel and torch's BSR routine, on a GPU.
defaults:
  - override /op: spmm
  - override /mask: random
  - override /plan: tiles
  - override /tuning: partial

seq_len: 4096
head_dim: 4096
heads: 1
device: cuda
roofline: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: triton,torch
      block: 16,32,64
      mask.sparsity: 0.25,0.5,0.625,0.75,0.85,0.9,0.95
