# @package _global_
# 10,080 points for a night on a GPU cluster: where does sparsity pay, for three models' attention?
# Count them first with --dry-run.
defaults:
  - override /backend: triton
  - override /mask: random
  - override /plan: tiles

sweep:
  named:
    model:
      bert_large: {heads: 16, head_dim: 64}
      gpt2_xl: {heads: 25, head_dim: 64}
      llama_7b: {heads: 32, head_dim: 128}
  # A mask of fewer than 32 x 32 blocks can't come near its sparsity in every row.
  where: [seq_len >= 32 * block]
  seconds: 8h

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      op: sddmm,spmm,attention
      dtype: float16,bfloat16
      seq_len: 512,1024,2048,4096,8192
      block: 16,32,64,128
      mask.sparsity: 0.5,0.6,0.7,0.75,0.8,0.85,0.9,0.95
      mask.seed: range(5)
