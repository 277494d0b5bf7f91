import csv
import json

from tests.e2e.project import Project


def table(project, point):
    with (project.out / "trials" / f"{point}.csv").open() as file:
        return list(csv.DictReader(file))


def params(line):
    return {key: value for key, value in line.items() if key.startswith("kernel.")}


def test_a_search_is_logged_continued_and_handed_on(tmp_path, device):
    project, command = (
        Project(tmp_path, lean=True),
        ("plan=tiles", "tuning=full", "tuning.finalists=2"),
    )
    first = project.sweep(*command, "seq_len=64", "tuning.trials=4", device=device.kind)
    (row,), before = first.rows, table(project, 0)
    assert (first.code, first.stderr, row["trials"]) == (0, "", 4)
    assert [line["stage"] for line in before] == ["screening"] * 4 + ["final"] * 2
    (winner,) = [line for line in before if line["winner"] == "true"]
    assert (winner["stage"], float(winner["time_us"])) == ("final", row["time_us"])

    history = project.mlflow().get_metric_history(row["run_id"], "best_tflops")
    rates = [float(line["tflops"]) for line in before[:4]]
    assert sorted((m.step, m.value) for m in history) == [(n, max(rates[:n])) for n in range(1, 5)]
    files = project.artifacts(row["run_id"])
    assert (files / "plan.png").exists()
    assert (files / "trials.csv").read_bytes() == (project.out / "trials/0.csv").read_bytes()
    assert len(json.loads((files / "trials.t4.json").read_text())["results"]) == 4

    more = project.sweep(*command, "seq_len=64,80", "tuning.trials=5", device=device.kind)
    assert (more.column("trials"), "failed" in more.stdout) == ([5, 5], False)
    assert table(project, 0)[4]["stage"] == "screening"  # This one is Optuna's.
    assert table(project, 0)[:4] == before[:4]  # The very same samples.
    if device.kind == "cpu":  # There a larger problem fills in the same further parameters.
        assert params(table(project, 1)[0]) == params(winner)
