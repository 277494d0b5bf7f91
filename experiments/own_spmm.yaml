# @package _global_
# A user's block-sparse C kernel on one sparsity curve with our SpMM. Run it in a checkout.
seq_len: 512
head_dim: ${seq_len}
heads: 1
device: cpu

sweep:
  named:
    kernel:
      yours: {op: custom, op.path: examples/tune/block_spmm.py}
      ours: {op: spmm}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      mask: random
      tuning: partial
      mask.sparsity: 0.5,0.75,0.9
