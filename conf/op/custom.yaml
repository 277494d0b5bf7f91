# @package _global_
defaults:
  - override /mask: none
  - override /backend: triton

op:
  _target_: orchestrator.ops.custom.op.Custom
  path: ???
  seq_len: ${seq_len}
  batch: ${batch}
  heads: ${heads}
  head_dim: ${head_dim}
  mask_block: ${block}
