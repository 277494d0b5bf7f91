"""The examples of the README and the docs.

The quick suite makes a dry run of each sweep. With --full, each page runs in a folder of its own:
its commands from top to bottom, and then its Python. `manual.LEFT_OUT` says what does not run.
"""

import functools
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

# Python runs as it is written. A sweep gets short timings, a few trials and no Ray.
BRIEFLY = "measure.min_time=0", "measure.max_time=0.1", "cluster=none"
TRIALS = 6
# These two have many large points.
SMALLER = {
    "+experiment=sparsity_curve": ["seq_len=128"],
    "+experiment=split_merge": ["seq_len=256"],
}
# The commands of performance.md are benchmarks.
PAGES = {p.name: p for p in manual.PAGES if p.name != "performance.md" and any(manual.steps(p))}
SWEEPS = [
    pytest.param(step, id=f"{page.stem}: {' '.join(step.arguments)}")
    for page in manual.PAGES
    for step in manual.steps(page)
    if step.is_sweep and not step.why_left_out
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    manual.furnish(path := tmp_path_factory.mktemp("checkout"))
    (path / "mlflow.db").write_bytes(empty_database())
    return path


def type_in(folder, step, arguments, code=0):
    """What it prints."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.e2e.forked"])
    command = context.Process(target=command_in, args=(folder, arguments, step.environment))
    command.start()
    command.join()
    said, warned = ((folder / name).read_text() for name in "12")
    assert command.exitcode == code, f"{step.text}\n{said}\n{warned}"
    return said


@pytest.mark.parametrize("step", SWEEPS)
def test_a_sweep_has_points_to_run(folder, step):
    said = type_in(folder, step, [*step.arguments, "--dry-run"])
    assert re.search(r"[1-9]\d* (new|cached)", said), said


def run_program(folder, *words):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "KERNELSWEEP_LOCKS": str(folder)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), env["PYTHONPATH"]])
    return subprocess.check_output(words, cwd=folder, env=env, text=True)


def run_command(folder, step):
    if step.arguments is None:
        return run_program(folder, "sh", "-c", step.text)
    if step.arguments[:1] == ["ui"]:
        with browser.ui(folder, *step.arguments[1:]) as address:
            return address
    if not step.is_sweep:
        return type_in(folder, step, step.arguments)
    words = [re.sub(r"(?<=\.trials=)\d+$", str(TRIALS), word) for word in step.arguments]
    if not any(word.startswith("seq_len=") for word in words):
        words += [more for word in step.arguments for more in SMALLER.get(word, ())]
    if "device=rocm" in words:  # The kernel is only built, and so its point is not ok.
        said = type_in(folder, step, [*words, *BRIEFLY], code=1)
        assert "unsupported" in said, said
        return said
    return type_in(folder, step, [*words, *BRIEFLY])


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    """Runs a page once, and gives its folder and all that it printed."""

    @functools.cache
    def run(name):
        every = list(manual.steps(PAGES[name]))
        if not (steps := [step for step in every if not step.why_left_out]):
            pytest.skip(every[0].why_left_out)
        manual.furnish(folder := tmp_path_factory.mktemp(name))
        said = [run_command(folder, step) for step in steps if step.language == "sh"]
        if code := "".join(step.text for step in steps if step.language == "python"):
            if "from_pretrained" in code:
                manual.furnish_model(folder)
            (folder / "page.py").write_text(code)
            said.append(run_program(folder, sys.executable, "page.py"))
        return folder, "".join(said)

    return run


# What a page must print, and the files that it must leave.
PRINTED = {
    "own-kernels.md": "{'UNROLL': ",
    "portfolios.md": "{'UNROLL': ",
    "pruned.md": "swapped",
    "extending.md": "softsign",
}
LEFT = {
    "reports.md": "block64/figures/speedup_vs_sparsity.pdf",
    "taking-kernels.md": "sddmm_c/libsddmm.so",
}


@pytest.mark.full
@pytest.mark.parametrize("name", PAGES)
def test_a_pages_examples_run(follow, name):
    folder, said = follow(name)
    assert "Traceback" not in said
    if name in PRINTED:
        assert PRINTED[name] in said
    if name in LEFT:
        assert (folder / LEFT[name]).stat().st_size


@pytest.mark.full
def test_the_example_of_fine_tuning_lowers_its_loss(follow):
    folder, _ = follow("training.md")
    said = run_program(folder, sys.executable, "examples/fine_tune.py")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", said)]
    assert len(losses) == 5
    assert losses[-1] < losses[0]


@pytest.mark.full
def test_the_ui_and_the_report_in_a_browser(follow):
    folder, _ = follow("reports.md")
    frame = orchestrator.results(workdir=folder)
    with browser.chromium() as page, browser.ui(folder) as address:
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
