# @package _global_
defaults:
  - override /mask: none

baseline: own  # No library knows this op.
op:
  _target_: softsign.Softsign
  rows: ${seq_len}
  cols: ${head_dim}
