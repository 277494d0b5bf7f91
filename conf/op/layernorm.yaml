# @package _global_
defaults:
  - override /mask: none

op:
  _target_: orchestrator.ops.norm.Layernorm
  shape: null  # [batch, seq_len, heads x head_dim]
  axes: 1
  eps: 1.0e-5
  gamma: true
  beta: true
  stats: false
  batch: ${batch}
  seq_len: ${seq_len}
  heads: ${heads}
  head_dim: ${head_dim}
