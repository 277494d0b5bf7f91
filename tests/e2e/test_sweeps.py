"""Sweeps that are large, limited in time, or searched."""

import csv
import json

from tests.e2e.project import Simulated

NAMED = "sweep.named={model:{small:{heads:1,mask:fixed},big:{heads:2,mask:window,mask.local:2}}}"


def test_a_large_sweep_runs_out_of_time_and_goes_on(tmp_path):
    project = Simulated(tmp_path, gpus="A")
    project.limits += ("sweep.where=seq_len % 10 != 0",)
    command = ("seq_len=range(11,171)", "+note='=1+1'", "+twice=${seq_len}")
    forecast = project.sweep(*command, "--dry-run", device="cuda")
    assert forecast.stdout.split()[5:12] == ["144", "new", "0", "cached", "16", "left", "out"]
    assert list(tmp_path.glob("kernelsweep-*")) == []

    go_on = project.hold(21)
    first = project.sweep(*command, "sweep.seconds=6", device="cuda")
    late = [row for row in first.rows if row["status"] == "timeout"]
    assert (first.code, first.stderr, len(first.rows)) == (1, "", 144)
    assert all("sweep.seconds" in row["error"] and not row["run_id"] for row in late)
    assert len(late) >= 135
    assert project.statuses()["KILLED"] == 1
    go_on()

    rest = project.sweep(*command, device="cuda")
    assert (rest.code, rest.stderr, sum(rest.column("cached"))) == (0, "", 144 - len(late))
    assert project.sizes("timed") == rest.column("seq_len")
    assert project.statuses() == {"FINISHED": 145}
    assert rest.stdout.index("[1/") < rest.stdout.index("All are checked: 144 points")
    parent = project.parent_of(rest)
    assert parent.data.params["head_dim"] == "4"
    sheet = json.loads((project.artifacts(parent.info.run_id) / "timesheet.json").read_text())
    (device,) = sheet["devices"]
    assert (device["model"], device["jobs"]) == ("simulated A", len(late))
    assert 0 < device["busy_s"] == sheet["measure_s"] < parent.data.metrics["time.wall_s"]


def test_paired_and_named_axes_and_users_text(tmp_path):
    project = Simulated(tmp_path)
    texts = ["=HYPERLINK(1)", "a' or '1'='1 <b>\x1b[2J", "x" * 7000]
    labels = ",".join(f'"{text}"' for text in texts)
    axes = (f"+label={labels}", "seq_len=32,48,64", "block=4,8,16", "backend=tvm", "dtype=float16")
    keys = ("sweep.zip=[label,seq_len,block]", NAMED, 'mlflow_experiment="it\'s `%`"')
    outcome = project.sweep(*axes, *keys)
    assert [
        (r["label"], r["seq_len"], r["block"], r["model"], r["mask"]) for r in outcome.rows
    ] == [
        (*shape, *model)
        for shape in zip(texts, (32, 48, 64), (4, 8, 16), strict=True)
        for model in (("small", "fixed"), ("big", "window"))
    ]
    assert (outcome.column("mask.local")[:2], outcome.column("heads")[:2]) == ([4, 2], [3, 3])
    assert "\x1b" not in outcome.stdout
    with (project.out / "results.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)][::2] == [f"'{texts[0]}", *texts[1:]]
    params = [project.mlflow().get_run(run).data.params for run in outcome.column("run_id")[::2]]
    assert [own["label"] for own in params[:2]] == texts[:2]
    path = params[2]["label"].rpartition("[whole in ")[2][:-1]
    whole = project.artifacts(outcome.rows[4]["run_id"]) / path
    assert json.loads(whole.read_text())["value"] == texts[2]


def test_a_search_finds_a_good_point_and_replays_from_the_cache(tmp_path):
    project = Simulated(tmp_path, gpus="A")
    command = ("seq_len=int(interval(16,400))", "block=8,16", "sweep.where=seq_len % 2 == 0")
    first = project.sweep(*command, "sweep.search.trials=30", device="cuda")
    assert (first.code, first.stderr, len(first.rows)) == (0, "", 30)
    assert (
        len({(row["seq_len"], row["block"]) for row in first.rows if row["seq_len"] % 2 == 0}) == 30
    )
    best = min(first.rows, key=lambda row: row["time_us"])
    assert abs(best["seq_len"] - 120) <= 10
    assert f"Best:    {best['name']}: time_us=" in first.stdout
    assert project.parent_of(first).data.tags["best_point"] == str(best["point"])

    project.runs = 0  # The same folder, in which it finds its own results.
    again = project.sweep(*command, "sweep.search.trials=30", device="cuda")
    assert again.rows == [row | {"cached": True} for row in first.rows]
    assert len(project.events("timed")) == 30

    project.runs = 0
    other = project.sweep(f"seq_len={best['seq_len']}", f"block={best['block']}", device="cuda")
    assert (other.rows, "so this one takes" in other.stderr) == (again.rows, True)
    assert json.loads((tmp_path / "out1-2/results.jsonl").read_text())["cached"]
