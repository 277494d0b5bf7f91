# @package _global_
defaults:
  - override /mask: none

op:
  _target_: orchestrator.ops.norm.Softmax
  shape: null  # [batch, heads, seq_len, seq_len]
  batch: ${batch}
  seq_len: ${seq_len}
  heads: ${heads}
