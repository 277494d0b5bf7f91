"""Masks, and the patterns that make them."""
