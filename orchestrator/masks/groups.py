"""The config groups, beside `mask`, that choose from its options."""

MASK_KEYS = ("weight_mask", "input_mask")
