# @package _global_
defaults:
  - override /mask: none

op:
  _target_: orchestrator.ops.expr.Expr
  path: ???  # Or else text.
  text: null
  inputs: {}
  seq_len: ${seq_len}
  batch: ${batch}
  heads: ${heads}
  head_dim: ${head_dim}
