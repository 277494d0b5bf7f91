# @package _global_
defaults:
  - override /mask: none

op:
  _target_: orchestrator.ops.gemm.Conv2d
  batch: ${batch}
  in_channels: ${heads}
  out_channels: ${head_dim}
  height: ${seq_len}
  width: ${seq_len}
  kernel: 3
  stride: 1
  padding: 1
  dilation: 1
  groups: 1
