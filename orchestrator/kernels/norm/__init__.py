"""Layernorm and softmax."""
