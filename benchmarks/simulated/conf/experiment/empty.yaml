# @package _global_
# Points that cost only what the framework does: two generates, a compile and a checked measurement.
defaults:
  - override /backend: empty
  - override /mask: random
  - override /plan: tiles

seq_len: 32
heads: 1
head_dim: 4
block: 4
dtype: float32
baseline: own
mask:
  sparsity: 0.5
measure:
  min_time: 0
