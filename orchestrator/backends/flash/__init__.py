"""FlashAttention-4 as a peer."""
