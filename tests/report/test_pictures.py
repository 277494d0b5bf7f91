import io

import numpy as np
from PIL import Image

from orchestrator.masks.patterns import Random, Window
from orchestrator.report.mask_picture import mask_png


def test_the_picture_of_a_mask_is_dark_where_it_is_kept():
    picture = np.array(
        Image.open(io.BytesIO(mask_png(Window(local=1).mask((32, 64), (16, 16))))).convert("RGB")
    )
    assert picture.shape == (256, 512, 3)
    assert (picture[64::128, 64::128, 0] < 128).tolist() == np.eye(2, 4, dtype=bool).tolist()
    large = Random(sparsity=0.5, seed=0).mask((2048, 2048), (1, 1))
    assert (
        100
        < np.median(np.array(Image.open(io.BytesIO(mask_png(large))).convert("RGB"))[..., 0])
        < 170
    )
