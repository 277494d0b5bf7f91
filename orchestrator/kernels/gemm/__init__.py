"""Dense products, and convolutions as products."""
