import itertools
import re

import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import orchestrator
from orchestrator.api.frame import frame_of
from orchestrator.cli import report as command
from orchestrator.report import figures
from orchestrator.report.charts import charts
from orchestrator.report.curves import axes_of
from orchestrator.util.errors import UsageError
from tests.rows import NO_BASELINE, failed, grid, timed, written

SPARSITIES = [0.25, 0.5, 0.75, 0.9]
# The sparsity at which each curve breaks even.
CROSSINGS = {("tvm", 16): 0.62, ("tvm", 32): 0.6, ("tvm", 64): 0.3}
CROSSINGS |= {("torch", 16): 0.821, ("torch", 32): 0.82, ("torch", 64): 0.819}
ROWS = grid(
    {"backend": ["tvm", "torch"], "block": [16, 32, 64], "mask.sparsity": SPARSITIES},
    lambda p: timed(9 * (1 - p["mask.sparsity"]) / (1 - CROSSINGS[p["backend"], p["block"]])),
)
FRAME = frame_of(ROWS, "a sweep", None)


def plotted(frame=FRAME, **choices):
    return orchestrator.plot(frame, ax=Figure((4.6, 3)).add_subplot(), **choices)


def curves_of(ax):
    return {
        line.get_label(): line
        for line in ax.lines
        if line.get_marker() and line.get_label()[0] != "_"
    }


def test_plot_draws_the_frames_figures_and_changes_no_setting():
    pyplot.switch_backend("agg")
    before = dict(matplotlib.rcParams)
    ax = orchestrator.plot(FRAME, x="sparsity", y="speedup", color="backend", style="block")
    assert ax.figure is pyplot.gcf()
    pyplot.close()
    assert dict(matplotlib.rcParams) == before
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Sparsity", "Speedup over dense (×)")
    lines = curves_of(ax)
    assert lines.keys() == curves_of(plotted()).keys()
    line, own = lines["torch, block 32"], FRAME.query("backend == 'torch' and block == 32")
    assert line.get_xydata().tolist() == own[["sparsity", "speedup"]].to_numpy().tolist()
    assert (
        line.get_color()
        == lines["torch, block 16"].get_color()
        != lines["TVM, block 32"].get_color()
    )
    assert [lines[f"TVM, block {b}"].is_dashed() for b in (16, 32)] == [False, True]
    entries = [text.get_text() for text in ax.get_legend().texts]
    assert entries[:5] == ["TVM", "torch", "block 16", "block 32", "block 64"]


def test_break_even_labels_stand_once_and_clear_of_each_other_and_of_the_lines():
    ax = plotted()
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == ["30%", "60\N{EN DASH}62%", "82%"]
    boxes = [text.get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert max(box.y1 for box in boxes) < ax.transData.transform((0, FRAME.speedup.min()))[1]


def test_other_limits_get_other_ticks():
    ax = plotted()
    ax.set_ylim(1.1, 1.4)
    assert sum(1.1 <= tick <= 1.4 for tick in ax.get_yticks()) >= 3


@pytest.mark.parametrize(
    ("choices", "lines", "points"),
    [
        ({"x": "mask.sparsity", "y": "time_us"}, 6, 4),
        ({"x": "density", "y": "tflops"}, 6, 4),
        ({"x": "block", "color": "mask.sparsity", "style": "backend"}, 8, 3),
        ({"color": "block"}, 6, 4),
        ({"x": "backend", "color": "mask.sparsity"}, 12, 2),
    ],
)
def test_any_column_can_be_drawn(choices, lines, points):
    ax = plotted(FRAME.assign(density=1 - FRAME.sparsity), **choices)
    assert [len(line.get_xdata()) for line in curves_of(ax).values()] == [points] * lines


def test_a_few_columns_of_two_sweeps_and_the_callers_style():
    own = FRAME.query("backend == 'tvm' and block == 16")[["sparsity", "speedup"]]
    both = pd.concat([own.assign(machine=name) for name in ("$a_{$", "b")])
    with matplotlib.rc_context({"axes.prop_cycle": matplotlib.cycler(color=["red", "blue"])}):
        ax = plotted(both, x="sparsity", color="machine")
    ax.legend()
    ax.figure.draw_without_rendering()  # As mathtext, the first name would be an error.
    lines = curves_of(ax).values()
    assert [(to_hex(line.get_color()), line.get_linestyle()) for line in lines] == [
        ("#ff0000", "-"),
        ("#0000ff", "-"),
    ]


def test_lines_that_look_the_same_are_not_joined_and_get_a_warning():
    frame = pd.concat([FRAME.assign(dtype=name) for name in "ab"])
    with pytest.warns(UserWarning, match="lines that differ in dtype"):
        ax = plotted(frame)
    assert sum(len(line.get_xdata()) == len(SPARSITIES) for line in ax.lines) == 12


@pytest.mark.parametrize(
    ("frame", "choices", "message"),
    [
        (FRAME, {"color": "backends"}, "color='backends'.* no such column. Did you mean backend"),
        (FRAME, {"x": ["block"]}, "no such column"),
        (FRAME, {"y": "backend"}, "y='backend' should have finite numbers, and has 'tvm'"),
        (FRAME, {"x": "boxes"}, "no row has both boxes and speedup"),
        (FRAME, {"style": "point"}, "style='point' has 24 values"),
        (FRAME.assign(**NO_BASELINE), {}, "y='speedup': no row has a value"),
        (FRAME[:0], {}, "no rows"),
    ],
)
def test_a_bad_column_is_named(frame, choices, message):
    with pytest.raises(ValueError, match=message):
        plotted(frame, **choices)


def test_a_report_takes_a_width_a_title_and_a_style(tmp_path):
    (style := tmp_path / "paper.mplstyle").write_text(
        "svg.fonttype: none\nsavefig.bbox: tight\naxes.prop_cycle: cycler(color=['123456'])"
    )
    folder = written(tmp_path / "out", [ROWS[0] | NO_BASELINE | {"tflops": None}])
    command.main([folder, "--width=127mm", "--title=<b>$5 or $6", f"--style={style}"])
    svg = (tmp_path / "out/report/figures/time_vs_point.svg").read_text()
    assert re.search(r'<svg [^>]*width="360pt"', svg)
    assert ">&lt;b&gt;$5 or $6<" in svg
    assert ("#123456" in svg, "SDDMM, random" in svg) == (True, False)
    assert "<h1>&lt;b&gt;$5 or $6</h1>" in (tmp_path / "out/report/report.html").read_text()
    with pytest.raises(UsageError, match=r"the style ggplt is no file .* ggplot"):
        command.main([folder, "--style=ggplt"])
    with pytest.raises(SystemExit):
        command.main([folder, "--width=0"])


def laid_out(rows, name, width):
    (chart,) = (chart for chart in charts(rows, axes_of(rows), {}) if chart.name == name)
    with figures.styled([]):
        figure = figures.figure_of(chart, ["a title"], figures.Layout(width))
        figure.draw_without_rendering()
    return figure


def layers(count):
    paths = [f"/checkpoints/llama/layers/{n}/self_attn.q_proj.weight.npy" for n in range(count)]
    rows = grid({"mask.path": paths, "backend": ["tvm", "triton"]})
    rows[0] |= failed("compile_error", "the entry function uses too much shared data, " * 3)
    return [row | {"sparsity": 0} for row in rows]


@pytest.mark.parametrize("width", [None, 3.3])
@pytest.mark.parametrize(
    ("name", "count"), [("speedup_vs_point", 3), ("failures", 3), ("winners", 3), ("winners", 30)]
)
def test_long_names_stay_inside_the_figure_and_leave_room_for_the_panel(name, count, width):
    figure = laid_out(layers(count), name, width)
    (ax,), (legend,) = figure.axes, figure.legends
    whole = ax.get_tightbbox()
    assert 0 <= whole.x0 < whole.x1 <= figure.bbox.x1
    assert legend.get_window_extent().y1 <= whole.y0
    assert ax.bbox.width > figure.bbox.width / 4
    if name == "speedup_vs_point":
        assert ax.get_yticklabels()[0].get_text().endswith("Triton")


def test_a_narrow_map_of_winners_runs_downwards_and_keeps_each_lead():
    axes = {"backend": ["tvm", "torch"], "block": [16, 64], "seq_len": [*range(1, 13)]}
    rows = grid(axes, lambda p: timed(1 if p["backend"] == "tvm" else p["block"] / 8))
    (ax,) = laid_out(rows, "winners", 3.3).axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["16", "64"]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {
        (x, y): f"{lead}.00×\nover torch" for x, lead in enumerate((2, 8)) for y in range(12)
    }


def test_a_report_of_some_points_spares_the_whole_one_and_leaves_no_stale_figure(tmp_path):
    rows = grid({"seq_len": [1, 2]}, lambda _: timed(5) | NO_BASELINE | {"tflops": None})
    folder, whole = written(tmp_path / "out", rows), tmp_path / "out/report"

    def stems(report):
        return {path.stem for path in (report / "figures").iterdir()}

    command.main([folder])
    (whole / "figures/time_vs_mine.pdf").touch()
    page = (whole / "report.html").read_bytes()
    command.main([folder, "--where", "seq_len=2"])
    assert (whole / "report.html").read_bytes() == page
    assert stems(tmp_path / "out/report-seq_len=2") == {"time_vs_point"}
    command.main([folder, "--where", "seq_len=2", "-o", str(whole)])
    assert stems(whole) == {"time_vs_point", "time_vs_mine"}
