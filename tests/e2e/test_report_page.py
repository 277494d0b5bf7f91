"""The report's page in a browser, on made-up results."""

import pytest

from orchestrator.cli import report as command
from orchestrator.tracking.closing import SweepSummary, closing_record
from tests.e2e import browser
from tests.rows import failed, grid, timed, written

pytestmark = pytest.mark.full

AXES = {
    "backend": ["tvm", "triton"],
    "block": [16, 32, 64],
    "mask.sparsity": [0.25, 0.5, 0.75, 0.95],
}
SPEEDUPS = "#speedup_vs_sparsity"


def figures(point):
    """Only TVM has times. Its block 16 never breaks even."""
    if point["backend"] == "triton":
        return failed("unsupported", "no GPU")
    sparsity, slope = point["mask.sparsity"], {16: 540, 32: 20, 64: 14}[point["block"]]
    note = "the CPU was busy" if point["block"] == 32 and sparsity < 0.6 else None
    return timed(slope * (1 - sparsity)) | {"sparsity": sparsity + 0.003, "note": note}


ROWS = grid(AXES, figures)


def closed(rows):
    return closing_record(SweepSummary("a sweep", [], {}, 0, None), rows, {}, {}, {}, pytest.fail)


@pytest.fixture(scope="module")
def tab():
    with browser.chromium() as page:
        yield page


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    command.main([written(folder, ROWS)])
    return folder / "report/report.html"


def opened(tab, path, width=1400):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto(path.as_uri())
    tab.locator("body[data-ready]").wait_for()
    return tab


@pytest.fixture
def page(tab, report):
    return opened(tab, report)


def test_a_kernel_that_stays_slower_has_not_reached_its_break_even(page):
    first, second, _ = page.locator("#break_even tbody tr").all_inner_texts()
    assert first.split("\t")[:3] == ["tvm", "16", "not reached (0.33× at 95.3%)"]
    assert second.split("\t")[2] == "55.3%"
    assert "**not reached (0.33× at 95.3%)**" in closed(ROWS).tags["mlflow.note.content"]


def test_a_note_says_for_how_many_points_it_holds_and_the_table_for_which(page):
    assert page.get_by_text("Note: the CPU was busy (at 2 of 24 points).").is_visible()
    page.locator("#points input").fill("busy")
    assert page.locator("#points tbody tr").count() == 2


def test_every_chart_names_the_only_back_end_with_times(page):
    legends = page.locator("section:not(#failures) .legend").all_inner_texts()
    assert len(legends) == 5
    assert all("TVM" in legend for legend in legends)
    assert "Triton: no GPU" in page.locator("#failures").inner_text()


def test_an_entry_of_the_legend_hides_its_lines(page):
    points = page.locator(f"{SPEEDUPS} .point")
    assert points.count() == 12 + 2  # With two rings.
    page.locator(SPEEDUPS).get_by_role("button", name="block 32").click()
    assert points.count() == 8 + 1
    page.locator(SPEEDUPS).get_by_role("button", name="TVM").click()
    assert points.count() == 0


def test_a_download_has_the_legend_and_the_setting(page):
    with page.expect_download() as saving:
        page.locator(f"{SPEEDUPS} [data-title='Download as SVG']").click()
    svg = saving.value.path().read_text()
    for words in (
        "TVM",
        "block 16",
        "block 64",
        "break-even",
        "SDDMM, random mask, float32, a $ chip",
    ):
        assert f">{words}<" in svg


def test_a_sandboxed_frame_offers_no_download_and_says_why(tab, report):
    (outer := report.with_name("outer.html")).write_text(
        '<iframe src="report.html" sandbox="allow-scripts" width="1200" height="700"></iframe>'
    )
    tab.goto(outer.as_uri())
    frame = tab.frame_locator("iframe")
    frame.locator("body[data-ready]").wait_for()
    assert frame.get_by_text("This frame can't save files").is_visible()
    assert frame.locator(f"{SPEEDUPS} [data-title='Zoom']").count() == 1
    assert frame.locator("[data-title^='Download']").count() == 0


def test_a_speedup_axis_has_ticks_at_one_at_its_top_and_after_a_zoom(page):
    ticks, area = page.locator(f"{SPEEDUPS} .ytick"), page.locator(f"{SPEEDUPS} .nsewdrag")
    whole = ticks.all_text_contents()
    assert "1" in whole
    assert float(whole[-1]) > max(row["speedup"] or 0 for row in ROWS)
    area.scroll_into_view_if_needed()
    box, one = area.bounding_box(), ticks.nth(whole.index("1")).bounding_box()
    page.mouse.move(box["x"] + 100, one["y"] - 25)  # Between two ticks.
    page.mouse.down()
    page.mouse.move(box["x"] + 300, one["y"] - 3, steps=4)
    page.mouse.up()
    ticks.nth(2).wait_for()
    page.locator(f"{SPEEDUPS} .ytick", has_text="1.").first.wait_for()
    assert all(1 < float(tick) < 3 for tick in ticks.all_text_contents())
    page.locator(f"{SPEEDUPS} [data-title='Reset axes']").click()
    page.locator(f"{SPEEDUPS} .ytick", has_text=whole[-1]).wait_for()
    assert ticks.all_text_contents() == whole


def test_the_filter_takes_what_the_command_line_and_the_legend_show(page):
    wanted = {
        "sparsity=0.95": 6,
        "mask.sparsity=.950": 6,
        "sparsity=95%": 6,
        "sparsity=0.953": 3,
        "block=16,64": 16,
        "block = 16, 64 backend=TVM": 8,
        "TVM": 12,
        "SDDMM dtype=float32": 24,
        "dtype=float16": 0,
        "block=6": 0,
        "blok=16": 0,
    }
    found = {}
    for text in wanted:
        page.locator("#points input").fill(text)
        found[text] = page.locator("#points tbody tr").count()
    assert found == wanted


def test_speedup_is_in_view_in_a_narrow_window(tab, tmp_path):
    paths = [f"/{'a long folder/' * 9}<b>{name}.npy" for name in "ab"]
    keys = {"mask.path": paths, "backend": ["tvm", "torch"], "tuning": ["partial", "full"]}
    rows = grid(keys | {"device_model": ["NVIDIA H100 80GB HBM3", "b"], "dtype": ["a", "b"]})
    (path := tmp_path / "report.html").write_bytes(closed(rows).files["report.html"])
    page = opened(tab, path, width=700)
    for cell in (page.locator(f"#points {tag}.speedup").first for tag in ("th", "td")):
        box = cell.bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] <= 700
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_the_map_of_winners_shows_each_long_name_whole(tab, tmp_path):
    paths = [f"/checkpoints/llama/layers/{n}/self_attn.q_proj.weight.npy" for n in range(4)]
    rows = grid({"mask.path": paths, "backend": ["tvm", "torch"]})
    (path := tmp_path / "report.html").write_bytes(closed(rows).files["report.html"])
    panel = opened(tab, path, width=700).locator("#winners .js-plotly-plot")
    title = panel.locator(".xtitle").bounding_box()
    names = [name.bounding_box() for name in panel.locator(".xtick text").all()]
    assert [0 < name["y"] + name["height"] <= title["y"] for name in names] == [True] * 4


def test_a_report_of_some_points_leaves_the_whole_page(tab, report):
    command.main([str(report.parents[1]), "--where", "block=32", "--where", "backend=tvm"])
    part = report.parents[1] / "report-block=32-backend=tvm/report.html"
    assert [opened(tab, one).locator("#points tbody tr").count() for one in (report, part)] == [
        24,
        4,
    ]
