# @package _global_
# Ten masks that people use, forward and backward, beside FlexAttention, FlashAttention-4 and cuDNN.
# Run it in a checkout, on a Hopper GPU, with the peers extra. Most of its time is their compiling.
device: cuda
dtype: bfloat16
seq_len: 8192
heads: 16
head_dim: 128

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
      - {+case: causal, mask: causal}
      - {+case: sinks, mask: sliding, mask.window: 1024}
      - +case: documents
        mask: document
        mask.causal: true
        mask.lengths: "[311,979,82,2147,241,673,178,2091,313,878,299]"
      - {+case: dilated, mask: dilated, mask.window: 1025}
      - {+case: strided, mask: function, mask.function: "benchmarks/attention_masks.py:strided"}
      - +case: longformer
        mask: function
        mask.function: benchmarks/attention_masks.py:longformer
        head_dim: 64
      - +case: natten2d
        mask: neighbourhood2d
        mask.grid: "[128,128]"
        mask.window: "[13,13]"
        seq_len: 16384
        head_dim: 64
      - +case: video3d
        mask: neighbourhood3d
        mask.grid: "[16,32,32]"
        mask.window: "[7,11,11]"
        seq_len: 16384
        heads: 8
      - {+case: stride16, mask: stride, seq_len: 4096, heads: 32, head_dim: 64}
      - +case: topk
        mask: function
        mask.function: benchmarks/attention_masks.py:topk
        mask.unit: block
        block: 64
        seq_len: 40768
