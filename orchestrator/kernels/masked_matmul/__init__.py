"""Products with masks: SDDMM, SpMM, and the general case."""
