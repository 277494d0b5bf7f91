# @package _global_
# Speedup against sparsity at one shape, with a curve for each block size.
defaults:
  - override /mask: random

seq_len: 1024
roofline: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      block: 16,64
      mask.sparsity: 0,0.25,0.5,0.75,0.9,0.95
