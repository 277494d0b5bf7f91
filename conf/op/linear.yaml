_target_: orchestrator.ops.masked_matmul.Linear
m: ${seq_len}  # Output features.
n: ${head_dim}  # Tokens.
k: ${seq_len}  # Input features.
block_m: ${block}
block_k: ${block}
