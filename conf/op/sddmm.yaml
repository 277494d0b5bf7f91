_target_: orchestrator.ops.sddmm.Sddmm
batch: ${batch}
heads: ${heads}
m: ${seq_len}
n: ${seq_len}
k: ${head_dim}
block_m: ${block}
block_n: ${block}
