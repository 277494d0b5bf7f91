import pytest

from orchestrator.sweeps.result_files import own_folder
from tests.rows import grid, written


def run(wanted, sweep, kernels=False, same=True, ends=True):
    """The name of the folder that the sweep got."""
    warnings = []
    with own_folder(wanted, sweep, kernels, lambda rows: same, warnings.append) as folder:
        written(folder, grid({"block": [16]}))
        if ends:
            (folder / "timesheet.json").touch()
    assert bool(warnings) == (folder != wanted)
    return folder.name


def test_each_sweep_keeps_its_folder_and_finds_it_again(tmp_path):
    names = [run(tmp_path / "out", sweep) for sweep in "abacb"]
    assert names == ["out", "out-2", "out", "out-3", "out-2"]


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ({}, {"same": False}, "out-2"),
        ({"ends": False}, {"same": False}, "out"),
        ({"kernels": True}, {}, "out-2"),
        ({}, {"kernels": True}, "out"),
    ],
)
def test_the_same_sweep_loses_no_finished_figure_and_no_kernel(tmp_path, first, second, name):
    run(tmp_path / "out", "a", **first)
    assert run(tmp_path / "out", "a", **second) == name


@pytest.mark.parametrize("name", ["results.jsonl", "results.csv"])
def test_results_of_unknown_origin_stay_and_nothing_leaves_the_current_folder(
    tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("mine")
    run(tmp_path, "a")
    assert (tmp_path / name).read_text() == "mine"
    assert (tmp_path / "results-2/results.jsonl").exists()
