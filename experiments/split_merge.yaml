# @package _global_
# Every plan on the stride mask as it grows, and on the fixed mask. plots/plan_vs_seq_len.png of the
# parent run has the planner's counts and times.
head_dim: 64
block: 16

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      plan: dense,cubes,merged,tiles,auto
    grids:
      - {mask: stride, heads: 8, seq_len: "range(128,1921,128)"}
      - {mask: fixed, heads: 4, seq_len: 512}
