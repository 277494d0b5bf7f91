"""The docs' commands for a CPU.

The sweeps would take half an hour, so they are dry runs unless KERNELSWEEP_DOCS=whole. With --full,
the pages on what follows a sweep run whole, and so does the README's start.
"""

import multiprocessing
import os
import re
import subprocess
import sys

import pytest

import orchestrator
from tests.e2e import browser, manual
from tests.e2e.forked import command_in
from tests.e2e.project import ROOT, empty_database

WHOLE = os.environ.get("KERNELSWEEP_DOCS") == "whole"
# In this order each finds most of its kernels in the cache.
STORIES = (
    "README.md",
    "comparing.md",
    "taking-kernels.md",
    "python.md",
    "reports.md",
    "extending.md",
)
BRIEFLY = "measure.min_time=0", "measure.max_time=0.1", "cluster=none", "plan=tiles"
BRIEF_CALL = f"overrides={BRIEFLY}, "
SWEEPS = [
    pytest.param(step, id=f"{page.stem}: {' '.join(step.arguments)}")
    for page in manual.PAGES
    for step in manual.steps(page)
    if not (WHOLE and page.name in STORIES) and step.is_sweep and step.is_for_a_cpu
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    manual.furnish(path := tmp_path_factory.mktemp("checkout"))
    (path / "mlflow.db").write_bytes(empty_database())
    return path


def type_in(folder, step, *further):
    """What it prints."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.e2e.forked"])
    arguments = [*step.arguments, *further]
    ray = WHOLE or "--dry-run" not in further
    command = context.Process(target=command_in, args=(folder, arguments, ray, step.environment))
    command.start()
    command.join()
    said, warned = ((folder / name).read_text() for name in "12")
    # A kernel for AMD is only built, and so its point is not ok.
    assert command.exitcode == int(WHOLE and "device=rocm" in arguments), (step.text, said, warned)
    return said


@pytest.mark.parametrize("step", SWEEPS)
def test_a_sweep_has_points_to_run(folder, step):
    said = type_in(folder, step, *[] if WHOLE else ["--dry-run"])
    assert re.search(r"[1-9]\d* (new|cached)|^\[1/", said, re.M), said


@pytest.fixture(scope="module")
def told(folder):
    """The pages that tell a story, run from top to bottom."""
    for name in STORIES:
        (page,) = (page for page in manual.PAGES if page.name == name)
        steps = [step for step in manual.steps(page) if step.is_for_a_cpu]
        for step in (step for step in steps if step.language == "sh"):
            if step.is_sweep:
                small = ["seq_len=128"] * ("+experiment=sparsity_curve" in step.text)
                type_in(folder, step, *[] if WHOLE else [*BRIEFLY, *small])
            elif step.words[0] == "make":
                subprocess.run(step.words, cwd=folder, check=True, capture_output=True)
            elif step.words[0] != "scripts/test" and step.arguments != ["ui"]:
                type_in(folder, step)
        if code := "".join(step.text for step in steps if step.language == "python"):
            code = code if WHOLE else re.sub(r"\.(tuned|sweep)\(", rf"\g<0>{BRIEF_CALL}", code)
            env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
            subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, check=True)
    return folder


@pytest.mark.full
@pytest.mark.parametrize("name", ["own-kernels.md", "portfolios.md"])
def test_a_page_on_tuning_runs(tmp_path, name):
    manual.furnish(tmp_path)
    (step,) = manual.steps(ROOT / "docs" / name)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    said = subprocess.check_output([sys.executable, "-c", step.text], cwd=tmp_path, env=env)
    assert b"{'UNROLL': " in said


@pytest.mark.full
def test_the_page_on_pruned_weights_runs(tmp_path):
    (step,) = (s for s in manual.steps(ROOT / "docs/pruned.md") if s.language == "python")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    said = subprocess.check_output([sys.executable, "-c", step.text], cwd=tmp_path, env=env)
    assert b"swapped" in said


@pytest.mark.full
def test_the_stories_leave_what_they_promise(told):
    assert (told / "block64/figures/speedup_vs_sparsity.pdf").read_bytes().startswith(b"%PDF")
    assert (told / "sddmm_c/libsddmm.so").exists()
    frame = orchestrator.results(workdir=told)
    assert frame[["op", "status", "trials"]].to_numpy().tolist() == [["softsign", "ok", 2]]
    # reports.md ran it last but one, and all from the cache.
    assert orchestrator.results("latest~1", told).attrs["axes"] == ["block", "mask.sparsity"]


@pytest.mark.full
def test_the_ui_and_the_report_in_a_browser(told):
    frame = orchestrator.results("latest~1", told)
    with browser.chromium() as page, browser.ui(told, "latest~1") as address:
        runs = address.partition("?")[0]
        page.goto(address)
        page.get_by_text("12 matching runs").wait_for()
        rows = page.locator(".ag-pinned-left-cols-container [row-index='0']")
        named = r"block=(\d+) sparsity=([\d.]+) \(sddmm random\)"
        block, sparsity = re.findall(named, rows.get_by_role("link").inner_text())[0]
        best = frame.set_index(["block", "mask.sparsity"]).loc[int(block), float(sparsity)]
        assert best.speedup == frame.speedup.max()
        assert {"block", "speedup"} <= set(page.locator(".ag-header-cell").all_inner_texts())
        search = page.get_by_test_id("search-box")
        numbers = "metrics.block > 9 and metrics.`mask.sparsity` >= 0.9"  # As a text, 16 < 9.
        search.fill(f"{search.input_value()} and {numbers}")  # The view's filter picks the sweep.
        search.press("Enter")
        page.get_by_text("4 matching runs").wait_for()

        page.goto(f"{runs}/{best.run_id}/artifacts/preview/kernel.s.txt")
        page.get_by_text("__tvm_ffi_sddmm").first.wait_for()
        page.get_by_text("plan.png").click()
        page.locator("img[src^='blob:'], img[src^='data:image/png']").first.wait_for()

        page.goto(f"{runs}/{frame.attrs['run_id']}/model-metrics")
        page.get_by_text("speedup_vs_sparsity_permille").first.wait_for()
        page.goto(f"{runs}/{frame.attrs['run_id']}/artifacts/report.html")
        report = page.frame_locator("iframe").first
        report.locator("body[data-ready]").wait_for()
        curves = report.locator("#speedup_vs_sparsity")
        assert frame.speedup.count() == 10  # Two masks of four blocks keep none of them.
        assert curves.locator(".point").count() >= 10
        curves.get_by_role("button", name="block 16").click()
        assert 4 <= curves.locator(".point").count() < 10
        report.locator("#points input").fill("block=64")
        assert report.locator("#points tbody tr").count() == 6


def test_links_lead_somewhere():
    for page in (*manual.PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"):
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall("^#+ (.*)", target.read_text(), re.M)
                names = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in names, (page, path, anchor)


def test_every_key_of_every_group_is_in_the_docs():
    import yaml

    text = "".join(page.read_text() for page in manual.PAGES)
    for path in (p for p in (ROOT / "conf").glob("*/*.yaml") if p.parent.name != "experiment"):
        config, group = yaml.safe_load(path.read_text()), path.parent.name
        keys = {path.stem, *config.get(group, config)} - {"_target_", "defaults", "kind"}
        assert [k for k in keys if not re.search(rf"[`.=]{k}[`.= ]", text)] == [], path
