import io
import itertools

import numpy as np
import pytest
from PIL import Image

from orchestrator.masks.random import Random
from orchestrator.masks.window import Window
from orchestrator.report.mask_picture import mask_png
from orchestrator.report.plots import curves, plots

BASE = {"op": "sddmm", "mask": "random", "seq_len": 64, "block": 16, "dtype": "float32"}
BASE |= {"device_model": "a $ chip", "name": "a point", "time_us": 5.0, "time_ci_us": 0.1}
DENSE = {"baseline_time_us": 9.0, "baseline_ci_us": 0.1, "speedup": 1.8, "speedup_ci": 0.1}


def grid(axes):
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return [
        BASE | DENSE | {"point": i, "sparsity": point.get("mask.sparsity", 0.5)} | point
        for i, point in enumerate(points)
    ]


def test_a_sparsity_curve_joins_only_points_of_one_shape():
    axes = {"seq_len": [64, 128], "mask.seed": [0, 1], "mask.sparsity": [0.9, 0.1, 0.5]}
    found = curves(grid(axes), list(axes))
    assert found.keys() == {"seq_len", "sparsity"}
    assert len(found["sparsity"]) == 4
    for line in found["sparsity"].values():
        assert len({(row["seq_len"], row["mask.seed"]) for row in line}) == 1
        assert [row["sparsity"] for row in line] == [0.1, 0.5, 0.9]


@pytest.mark.parametrize(
    ("axes", "x"),
    [
        ({}, "point"),
        ({"plan": ["dense", "tiles"]}, "point"),
        ({"mask": ["stride", "fixed"]}, "sparsity"),
        ({"mask.sparsity": [0, 0.5, 1]}, "sparsity"),
        ({"block": [4, 64], "text": ["$a_{$", "b"]}, "block"),
        ({"measure.threads": ["null", 1]}, "point"),
    ],
)
def test_any_sweep_gets_its_plots(axes, x):
    figures = ("time", "speedup", "plan") if "plan" in axes else ("time", "speedup")
    assert plots(grid(axes), list(axes)).keys() == {f"{figure}_vs_{x}.png" for figure in figures}


@pytest.mark.filterwarnings("error")
def test_a_key_that_no_line_runs_along_gets_no_plot_and_many_lines_no_legend():
    rows = grid({"plan": list("abcdefg"), "heads": [8], "seq_len": [1, 2]})
    rows += grid({"plan": list("abcdefg"), "heads": [4], "seq_len": [3]})
    assert {name.partition("_vs_")[2] for name in plots(rows, ["plan", "heads", "seq_len"])} == {
        "seq_len.png"
    }


def test_points_without_a_time_or_a_baseline():
    rows = grid({"seq_len": [1, 2, 3]})
    assert plots([row | {"time_us": None} for row in rows], ["seq_len"]) == {}
    assert "time_vs_seq_len.png" in plots([row | dict.fromkeys(DENSE) for row in rows], ["seq_len"])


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


@pytest.mark.parametrize(
    "axes", [{"seq_len": [64, 128]}, {"op.shape": [[4, 8], [4, 16]]}, {"mask.sparsity": [0.1, 0.5]}]
)
def test_points_without_a_baseline_get_a_plot_of_their_times_alone(axes):
    rows = [row | dict.fromkeys(DENSE) for row in grid(axes)]
    assert [name.partition("_")[0] for name in plots(rows, list(axes))] == ["time"]
