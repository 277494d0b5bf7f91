"""A sweep's mask, in the forms that a user's `args` can ask for."""

from collections.abc import Callable

import numpy as np

from orchestrator.masks.mask import Mask


def _block_starts(mask: Mask) -> np.ndarray:
    return np.append(0, mask.blocks.sum(2).cumsum()).astype(np.int32)


FORMS: dict[str, Callable[[Mask], np.ndarray]] = {
    "mask": lambda mask: mask.by_layout(mask.dense()),
    "block_mask": lambda mask: mask.by_layout(mask.blocks).copy(),
    # The kept blocks in CSR form, one layout's block rows after the other's.
    "block_starts": _block_starts,
    "block_columns": lambda mask: np.nonzero(mask.blocks)[2].astype(np.int32),
}
