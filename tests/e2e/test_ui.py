"""`kernelsweep ui` in a browser, on copies of one workdir with two real sweeps."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import orchestrator
from orchestrator.tracking.client import Client
from orchestrator.tracking.closing import SweepSummary, closing_record
from orchestrator.util.files import read_folder
from tests.e2e import browser
from tests.e2e.project import ROOT, Project, empty_database
from tests.rows import grid

pytestmark = pytest.mark.full
SMALL = "seq_len=64", "plan=tiles", "baseline=own", "mask=random", "cluster=none"
SPARSITIES = "mask.sparsity=0.1,0.15,0.2,0.25,0.3,0.35"
# Root may write to any file, unless it gives that up.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("cluster"))
    assert project.sweep(*SMALL, "block=16,32", SPARSITIES).code == 0
    assert project.sweep(*SMALL, "block=16", "mask.sparsity=0.1,0.2").code == 0
    return project.folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "at home")


def show_artifacts(page, address, frame):
    runs = address.partition("?")[0]
    page.goto(f"{runs}/{frame.run_id[0]}/artifacts/preview/kernel.s.txt")
    page.get_by_text("__tvm_ffi_sddmm").first.wait_for()
    page.goto(f"{runs}/{frame.attrs['run_id']}/artifacts/report.html")
    report = page.frame_locator("iframe").first
    report.locator("body[data-ready]").wait_for()
    assert report.get_by_text("This frame can't save files").is_visible()
    assert report.locator("[data-title^='Download']").count() == 0


@pytest.mark.parametrize("read_only", [False, True])
def test_a_moved_workdir_opens_whole(original, copy, tmp_path, request, read_only):
    gone = original.rename(tmp_path / "gone")
    request.addfinalizer(lambda: gone.rename(original))
    before, under = read_folder(copy), AS_A_USER * read_only
    if read_only:
        subprocess.run(["chmod", "-R", "a-w", copy], check=True)
        request.addfinalizer(lambda: subprocess.run(["chmod", "-R", "u+w", copy], check=True))
    frame = orchestrator.results(workdir=copy)
    export = [*under, sys.executable, ROOT / "run.py", "export", frame.run_id[0], "--to=c"]
    subprocess.run([*export, f"--output={tmp_path}/c"], cwd=copy, check=True)
    assert (tmp_path / "c/sddmm.h").exists()
    kernel = orchestrator.load(frame.run_id[0], copy)
    w = np.ones((3, 64, 64), np.float32)
    assert np.array_equal(kernel.to_dense(kernel(w, w)), w @ w * kernel.mask)
    with browser.chromium() as page, browser.ui(copy, under=under) as address:
        page.goto(address)
        page.get_by_text("2 matching runs").wait_for()
        show_artifacts(page, address, frame)
    assert (read_folder(copy) == before) == read_only
    assert not original.exists()


def test_a_further_sweep_stays_in_the_copy(original, copy, tmp_path):
    before, project = read_folder(original), Project(copy)
    project.runs = 2
    outcome = project.sweep(*SMALL, "block=32", "mask.sparsity=0.1")
    assert (project.artifacts(outcome.rows[0]["run_id"]) / "kernel/signature.json").exists()
    assert read_folder(original) == before
    assert orchestrator.load(copy, workdir=tmp_path).mask.shape[-1] == 64
    with browser.chromium() as page, browser.ui(tmp_path, copy) as address:
        for sweep in ("latest", "latest~1"):
            show_artifacts(page, address, orchestrator.results(sweep, copy))


def test_two_sweeps_stay_open_side_by_side(copy):
    with (
        browser.chromium() as page,
        browser.ui(copy, "latest~1") as earlier,
        browser.ui(copy) as later,
    ):
        for address, count in ((earlier, 12), (later, 2), (earlier, 12)):
            page.goto(address)
            page.get_by_text(re.compile(f"^{count} matching runs")).wait_for()


def test_compare_and_the_charts_tell_the_runs_apart(copy):
    with browser.chromium(height=1000) as page, browser.ui(copy, "latest~1") as address:
        page.goto(address)
        page.get_by_text("12 matching runs").wait_for()
        names = page.locator(".ag-pinned-left-cols-container").get_by_role("link")
        names.nth(11).wait_for()
        assert len({name[:12] for name in names.all_inner_texts()}) == 12  # The charts cut them.
        page.locator(".ag-header-select-all input:visible").first.click()
        page.get_by_role("button", name="Compare").click()
        page.get_by_role("tab", name="Scatter Plot").click()
        legend = page.locator(".legend .traces")
        legend.nth(11).wait_for()
        assert len({label.split()[0] for label in legend.all_text_contents()}) == 12
        colours = legend.locator(".scatterpts").evaluate_all("all => all.map(p => p.style.fill)")
        assert len(set(colours)) == 12


def test_mlflows_curve_has_a_sparsity_near_one_in_its_place(tmp_path):
    (tmp_path / "mlflow.db").write_bytes(empty_database())
    rows, summary = grid({"mask.sparsity": [0.9, 0.99, 0.995]}), SweepSummary("", [], {}, 0, None)
    closing = closing_record(summary, rows, None, {}, {}, pytest.fail)
    run = Client(tmp_path, "kernelsweep").add(dataclasses.replace(closing, name="made up"))
    with browser.chromium(height=2000) as page, browser.ui(tmp_path) as address:
        page.goto(f"{address}#/experiments/1/runs/{run}/model-metrics")
        page.get_by_text("speedup_vs_sparsity_permille").first.wait_for()
        curve = page.locator(".js-plotly-plot:has(.js-line)").first
        assert curve.evaluate("plot => plot.data[0].x") == [900, 990, 995]
