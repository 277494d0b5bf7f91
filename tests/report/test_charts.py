import dataclasses
import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.report import figures
from orchestrator.report.charts import charts
from orchestrator.report.curves import axes_of, break_evens, curves
from orchestrator.report.drawing import COLOURS, DASHES, legend
from orchestrator.report.scales import log_axis
from orchestrator.report.words import setting
from orchestrator.tracking.closing import SweepSummary, closing_record
from tests.rows import NO_BASELINE, failed, grid, rows_of, timed

VALUES = {
    "backend": ["tvm", "triton", "torch"],
    "mask": ["random", "stride"],
    "mask.sparsity": [0.9, 0, 0.5, 1, None],
    "mask.seed": list(range(9)),
    "seq_len": [64, 128, 4096],
    "block": [16, 64],
    "plan": ["tiles", "cubes"],
    "op.shape": [[4, 8], [8, 4]],
    "op.shared_w": [True, False],
    "device_model": ["a", "b"],
    "x": [-1.5, 0, "$a_{$"],
}


@st.composite
def sweeps(draw):
    """Grids with holes, failures and wild intervals."""
    keys = draw(st.lists(st.sampled_from(list(VALUES)), max_size=4, unique=True))
    rng, kept = random.Random(draw(st.integers(0, 99))), draw(st.sampled_from([1, 0.5, 0.1]))
    forms = [timed(0.01), timed(1e6, reach=300), timed(3) | NO_BASELINE, failed("timeout", "3 s")]
    rows = grid({k: VALUES[k] for k in keys}, lambda _: rng.choice([*forms, timed(5), timed(20)]))
    return [row for row in rows if rng.random() < kept] or rows[:1]


def named(rows, progress=None):
    return {chart.name: chart for chart in charts(rows, axes_of(rows), progress or {})}


def logged(rows, warn=pytest.fail, report=True):
    ending = SweepSummary("a sweep", [], {}, 0, None)
    return closing_record(ending, rows, {} if report else None, {}, {"results.csv": b""}, warn)


@pytest.mark.parametrize(
    ("broken", "left"),
    [
        ("orchestrator.tracking.closing.charts", []),
        ("orchestrator.tracking.closing.page", []),
        ("orchestrator.report.figures.draw", ["report.html"]),
    ],
)
def test_a_report_that_cannot_be_drawn_costs_nothing_else(monkeypatch, broken, left):
    monkeypatch.setattr(broken, lambda *_, **__: 1 / 0)
    warnings = []
    record = logged(grid({"seq_len": [64, 128]}), warnings.append)
    assert (record.status, record.metrics["points_ok"]) == ("FINISHED", [(0, 2)])
    assert list(record.files) == ["results.csv", *left]
    assert ["ZeroDivisionError" in warning for warning in warnings] == [True]


@given(sweeps())
def test_a_line_joins_points_that_differ_in_one_key_and_no_point_is_lost(rows):
    by_point, found = {row["point"]: row for row in rows}, named(rows)
    json.dumps(found, default=vars, allow_nan=False)
    for chart in (chart for name, chart in found.items() if name.startswith(("time_", "speedup_"))):
        shown = [point for panel in chart.panels for s in panel.series for point in s.points or ()]
        assert len(shown) == len(set(shown))
        if chart.name in ("time_vs_point", "time_vs_sparsity", "time_vs_seq_len"):
            assert set(shown) == {row["point"] for row in rows if row["time_us"]}
        for panel in chart.panels:
            lines = [series for series in panel.series if series.kind == "line"]
            assert len({(line.colour, line.dash) for line in lines}) == len(lines)
            assert all(s.colour < len(COLOURS) and s.dash < len(DASHES) for s in lines)
            for line in lines:
                differ = [
                    k for k in VALUES if len({str(by_point[p].get(k)) for p in line.points}) > 1
                ]
                assert differ == [
                    chart.name.partition("_vs_")[2].replace("sparsity", "mask.sparsity")
                ]
                assert line.x == sorted(line.x)


@settings(max_examples=10)
@given(sweeps())
def test_any_sweep_can_be_drawn(rows):
    for chart in named(rows).values():
        (first, *_) = figures.pages(chart)
        one = dataclasses.replace(first, panels=first.panels[:1])
        assert (
            b"<svg"
            in figures.draw(one, setting(rows), ["svg"], 30, figures.Layout())[f"{chart.name}.svg"]
        )


def test_a_sparsity_curve_joins_only_points_of_one_shape():
    axes = {"seq_len": [64, 128], "mask.seed": [0, 1], "mask.sparsity": [0.9, 0.1, 0.5]}
    found = curves(grid(axes), list(axes))
    assert found.keys() == {"seq_len", "sparsity"}
    assert len(found["sparsity"]) == 4
    for line in found["sparsity"]:
        assert len({(row["seq_len"], row["mask.seed"]) for row in line}) == 1
        assert [row["sparsity"] for row in line] == [0.1, 0.5, 0.9]


def test_each_kind_of_mask_runs_along_its_own_key_and_paired_sizes_are_not_joined():
    points = [{"mask": "random", "mask.sparsity": s, "mask.local": None} for s in (0.2, 0.8)]
    points += [{"mask": "window", "mask.sparsity": None, "mask.local": n} for n in (1, 2, 3)]
    rows = rows_of(
        points, lambda p: timed(5) | {"sparsity": p["mask.sparsity"] or 1 / p["mask.local"]}
    )
    (panel,) = named(rows)["speedup_vs_sparsity"].panels
    assert [(s.label, len(s.x)) for s in panel.series[:2]] == [
        ("random mask", 2),
        ("window mask", 3),
    ]
    paired = named(rows_of([{"seq_len": 64, "heads": 1}, {"seq_len": 128, "heads": 2}]))
    assert {s.kind for p in paired["time_vs_seq_len"].panels for s in p.series} == {
        "marks",
        "crosses",
    }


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
def test_any_sweep_logs_its_plots(axes, x):
    quantities = ("time", "speedup", "plan") if "plan" in axes else ("time", "speedup")
    assert logged(grid(axes)).files.keys() == {
        "results.csv",
        "report.html",
        *(f"plots/{q}_vs_{x}.png" for q in quantities),
    }


def test_a_key_that_no_line_runs_along_gets_no_chart():
    rows = grid({"plan": list("abcdefg"), "heads": [8], "seq_len": [1, 2]})
    rows += grid({"plan": list("abcdefg"), "heads": [4], "seq_len": [3]})
    assert {name.partition("_vs_")[2] for name in named(rows) if "_vs_" in name} == {"seq_len"}


@pytest.mark.parametrize(
    "axes", [{"seq_len": [64, 128]}, {"op.shape": [[4, 8], [4, 16]]}, {"mask.sparsity": [0.1, 0.5]}]
)
def test_points_without_a_baseline_or_without_a_time(axes):
    found = named(grid(axes, lambda _: timed(5) | NO_BASELINE))
    assert [name.partition("_")[0] for name in found] == ["time", "roofline"]
    assert list(named(grid(axes, lambda _: failed("timeout", "late")))) == ["failures"]


def test_a_wild_interval_does_not_flatten_its_panel():
    rows = grid({"op": ["a", "b"]}, lambda p: timed(20, reach=218) if p["op"] == "a" else timed(40))
    low, high = named(rows)["time_vs_point"].panels[0].x.limits
    assert 1 < low < high <= 100


def test_the_break_even_is_exact_for_a_time_that_is_linear_in_the_density():
    slopes = {16: 40, 32: 12, 64: 5, 8: 200}
    axes = {"block": list(slopes), "mask.sparsity": [0.2, 0.5, 0.9]}
    rows = grid(
        axes, lambda p: timed(1 + slopes[p["block"]] * (1 - p["mask.sparsity"]), reach=0.01)
    )
    found = break_evens(rows, list(axes))
    texts = ["80.0%", "33.3%", "at most 20.0%", "not reached (0.43× at 90.0%)"]
    assert [str(one) for one in found] == texts
    assert 0.79 < found[0].interval[0] < 0.8 < found[0].interval[1] < 0.81
    metrics = logged(rows, report=False).metrics
    assert {name: round(steps[0][1], 3) for name, steps in metrics.items() if "break" in name} == {
        "break_even_sparsity_at_most": 0.2,
        "break_even_sparsity/block:16": 0.8,
        "break_even_sparsity/block:32": 0.333,
        "break_even_sparsity_at_most/block:64": 0.2,
        "break_even_sparsity_above/block:8": 0.9,
        "break_even_not_reached/block:8": 1,
    }
    assert metrics["speedup_vs_sparsity_percent/block:64"] == [(20, 9 / 5), (50, 9 / 3.5), (90, 6)]
    others = logged([row for row in rows if row["block"] != 64], report=False).metrics
    assert others["break_even_sparsity"] == [(0, pytest.approx(1 / 3))]


def test_only_the_last_crossing_counts():
    times = {0: 8, 0.25: 10, 0.5: 8}
    rows = grid({"mask.sparsity": list(times)}, lambda point: timed(times[point["mask.sparsity"]]))
    assert [one.sparsity for one in break_evens(rows, ["mask.sparsity"])] == [pytest.approx(0.375)]


def test_the_map_has_each_back_ends_best_and_the_dense_library():
    times = {("a", 1): 2, ("b", 1): 4, ("a", 2): 6, ("b", 2): 5.999, ("a", 3): 18, ("b", 3): 99}
    axes = {"backend": ["a", "b"], "plan": ["p", "q"], "seq_len": [3, 1, 2]}
    rows = grid(axes, lambda p: timed(times[p["backend"], p["seq_len"]] * (1 + (p["plan"] == "p"))))
    (panel,) = named(rows)["winners"].panels
    cells = {
        panel.x.names[x]: (s.label, text)
        for s in panel.series
        for x, text in zip(s.x, s.texts, strict=True)
    }
    assert cells == {
        "1": ("a", "2.00×\nover b"),
        "2": ("b", "≈ a"),
        "3": ("dense library", "2.00×\nover a"),
    }


def test_failures_by_cause_the_roof_and_tuning():
    causes = [failed("out_of_memory", f"it takes {n} GiB") for n in (3, 4.5)]
    causes += [
        failed("unsupported", "no bfloat16"),
        timed(5) | {"peak_tflops": 2, "peak_gbps": 100},
        failed("ok", "the device stayed busy") | {"tflops": None},
    ]
    rows = grid({"seq_len": [0, 1, 2, 3, 4]}, lambda point: causes[point["seq_len"]])
    found = named(rows, {3: [(1, 9.0), (7, 5.0)]})
    (panel,) = found["failures"].panels
    assert panel.y.names == ["it takes # GiB", "no bfloat16", "the device stayed busy"]
    assert {series.label: series.x for series in panel.series} == {
        "no time": [1],
        "unsupported": [1],
        "out of memory": [2],
    }
    point, roof = found["roofline"].panels[0].series
    assert (point.x, roof.x[1], roof.y) == ([pytest.approx(1000 / 9)], 20, [1, 2, 2])
    assert found["tuning"].panels[0].series[0].y == [9, 5]


PRODUCT = {"op": "spmm", "op.batch": 1, "op.heads": 8, "op.m": 96, "op.n": 32, "op.k": 96}


@pytest.mark.parametrize(
    ("point", "words"),
    [
        ({"op": "expr", "mask": "none", "op.seq_len": 64, "op.rows": 3}, "expr, rows 3"),
        ({"op": "custom", "mask": "none", "op.path": "/a/b.py", "op.mask_block": 16}, "b.py"),
        (
            {"op": "layernorm", "mask": "none", "op.shape": [4, 8], "op.eps": 1},
            "layernorm, shape 4 × 8",
        ),
        (
            PRODUCT | {"op.block_m": 1, "op.block_k": 4},
            "SpMM, random mask, block 1 × 4, M = K = 96, N = 32, 8 heads",
        ),
        (PRODUCT | {"plan_used": "csr"}, "SpMM, random mask, M = K = 96, N = 32, 8 heads"),
    ],
)
def test_a_title_names_only_what_the_op_uses(point, words):
    found = setting(rows_of([point | {"threads": 2}]))
    assert ", ".join(found) == f"{words}, TVM, float32, a $ chip, 2 threads"


@pytest.mark.parametrize(
    ("axes", "entries", "panels"),
    [
        (
            {"plan": ["a", "b"], "block": [64, 16], "backend": ["torch", "tvm"]},
            [("torch", 2, 0), ("TVM", 0, 0), ("block 16", None, 0), ("block 64", None, 1)],
            ["plan a", "plan b"],
        ),
        ({"block": [16, 64]}, [("block 16", 0, 0), ("block 64", 1, 1)], [""]),
        (
            {"heads": [1, 2], "backend": ["mine", "tvm"]},
            [("mine", 1, 0), ("TVM", 0, 0), ("1 head", None, 0), ("2 heads", None, 1)],
            [""],
        ),
        ({"op": ["a", "b"], "dtype": ["c", "d"]}, [("c", 0, 0), ("d", 1, 0)], ["a", "b"]),
    ],
)
def test_colour_is_the_back_ends_and_dashes_are_the_blocks(axes, entries, panels):
    found = named(grid(axes | {"mask.sparsity": [0.1, 0.5]}))["speedup_vs_sparsity"].panels
    assert [(s.label, s.colour, s.dash) for s in legend(found) if s.kind == "line"] == entries
    assert [", ".join(panel.where.values()) for panel in found] == panels


@pytest.mark.parametrize("x", [{}, {"seq_len": [64, 128]}, {"mask.sparsity": [0.1, 0.5]}])
@pytest.mark.parametrize(("key", "word"), [("backend", "TVM"), ("dtype", "tvm")])
def test_every_chart_names_the_one_value_that_has_times(x, key, word):
    rows = grid(
        {key: ["a", "tvm"]} | x, lambda p: timed(5) if p[key] == "tvm" else failed("timeout", "")
    )
    for name, chart in named(rows).items():
        (panel,) = chart.panels
        words = [*panel.where.values(), *(panel.y.names or ()), *(s.label for s in panel.series)]
        assert word in words or name == "failures"
    assert all(
        name.endswith(f"/{key}:tvm")
        for name in logged(rows, report=False).metrics
        if "_vs_" in name
    )


@given(st.floats(1e-4, 1e4), st.floats(1e-4, 1e4))
def test_a_speedup_axis_has_a_tick_at_one_and_at_its_top(one, other):
    axis = log_axis("", [one, other, 1])
    assert 1 in axis.ticks
    assert axis.limits[1] == axis.ticks[-1] > max(one, other)
    assert 2 <= len(axis.ticks) <= 8


@pytest.mark.parametrize(
    ("sparsities", "unit", "steps"),
    [
        ([0.2499, 0.9, 1], "percent", [25, 90, 100]),
        ([0.5, 0.995], "permille", [500, 995]),
        ([0.5, 0.9999], "ppm", [500_000, 999_900]),
        ([0.5, 0.9999999], "ppb", [500_000_000, 999_999_900]),
    ],
)
def test_mlflows_curve_has_each_sparsity_in_its_place(sparsities, unit, steps):
    metrics = logged(grid({"mask.sparsity": sparsities}), report=False).metrics
    assert [step for step, _ in metrics[f"speedup_vs_sparsity_{unit}"]] == steps


def test_a_very_large_sweep_leaves_its_page_to_the_command():
    record = logged(grid({"seq_len": range(1, 20_002)}))
    assert list(record.files) == ["results.csv"]
    assert "run `kernelsweep report`" in record.tags["mlflow.note.content"]


def test_ten_thousand_points_make_small_panels_and_a_search_one_cloud():
    axes = {
        "op": ["a", "b"],
        "backend": ["x", "y"],
        "block": [16, 32, 64, 128],
        "mask.seed": range(9),
    }
    axes |= {"seq_len": [2**n for n in range(7)], "mask.sparsity": [n / 10 for n in range(10)]}
    panels = named(grid(axes))["speedup_vs_sparsity"].panels
    assert len(panels) == 2 * 9 * 7
    assert {sum(len(series.points or ()) for series in panel.series) for panel in panels} == {80}
    search = rows_of({"mask.sparsity": abs(math.sin(n)), "op.k": n} for n in range(500))
    assert len(named(search)["speedup_vs_sparsity"].panels) == 1


def test_a_figure_explains_the_marks_that_it_uses():
    for noisy in (True, False):
        rows = rows_of(
            [{"seq_len": 64}, {"seq_len": 128}], lambda _, n=noisy: timed(5) | {"noisy": n}
        )
        chart = named(rows)["speedup_vs_seq_len"]
        (svg,) = figures.draw(chart, setting(rows), ["svg"], 30, figures.Layout()).values()
        assert (b"noisy" in svg, b"break-even" in svg) == (noisy, False)


@pytest.mark.parametrize("key", ["baseline_name", "threads"])
@pytest.mark.parametrize("x", ["seq_len", "mask.sparsity"])
def test_a_curve_joins_no_points_whose_baselines_or_threads_differ(x, key):
    values = {"seq_len": [1, 2, 3, 4], "mask.sparsity": [0.1, 0.2, 0.3, 0.4]}[x]
    other = {"baseline_name": "torch sdpa causal", "threads": 1}[key]
    rows = [row | {"baseline_name": "torch sdpa", "threads": 2} for row in grid({x: values})]
    rows[2:] = [row | {key: other} for row in rows[2:]]
    (lines,) = curves(rows, axes_of(rows)).values()
    assert [[row["point"] for row in line] for line in lines] == [[0, 1], [2, 3]]


def test_a_sweep_of_threads_is_one_curve():
    rows = [row | {"threads": row["measure.threads"]} for row in grid({"measure.threads": [1, 2]})]
    assert curves(rows, axes_of(rows)) == {"measure.threads": [rows]}
