# @package _global_
defaults:
  - override /mask: none

op:
  _target_: orchestrator.ops.gemm.Matmul
  batch: ${batch}
  heads: ${heads}
  m: ${seq_len}
  n: ${seq_len}
  k: ${head_dim}
  layout: NN
