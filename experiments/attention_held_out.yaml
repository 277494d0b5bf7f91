# @package _global_
# Five more masks and shapes, to which no kernel and no cost model was fitted. Run it as attention.yaml.
device: cuda
dtype: bfloat16

defaults:
  - override /op: attention
  - override /plan: tiles
  - override /tuning: partial

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      op.pass: forward,backward
      backend: tvm,torch,flash,cudnn
    grids:
      - +case: prefix
        mask: prefix
        mask.length: 1000
        seq_len: 6144
        heads: 32
        op.kv_heads: 8
        head_dim: 128
      - {+case: bigbird, mask: bigbird, block: 64, batch: 2, seq_len: 8192, heads: 12, head_dim: 64}
      - +case: axial
        mask: function
        mask.function: benchmarks/attention_masks.py:axial
        seq_len: 9216
        heads: 16
        head_dim: 64
      - +case: dilated2d
        mask: function
        mask.function: benchmarks/attention_masks.py:dilated2d
        seq_len: 12544
        heads: 12
        head_dim: 128
      - +case: diffusion
        mask: function
        mask.function: benchmarks/attention_masks.py:block_diffusion
        seq_len: 10240
        heads: 12
        head_dim: 128
