import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest

from orchestrator.cli import compare as command
from orchestrator.report.compare.matching import matched
from orchestrator.report.compare.verdicts import judged, noise_of
from orchestrator.tracking import records
from orchestrator.tracking.client import Client
from orchestrator.tracking.sweeps import Sweep
from orchestrator.util.errors import UsageError
from tests.e2e.project import empty_database
from tests.rows import NO_BASELINE, failed, grid, timed, written


def pairs(a, b, ignored=(), params=None):
    return matched(Sweep("a", a, Path()), Sweep("b", b, Path(), params=params or {}), ignored)


def words(a, b, threshold=0.05):
    found = pairs(a, b)
    return [judged(pair, noise_of(found), threshold).word for pair in found]


def noisy(count, noise, seed, factor=lambda size: 1, machine=1):
    """Each time strays from run to run by more than its samples show."""
    rng = random.Random(seed)

    def figures(point):
        time, dense = (machine * math.exp(rng.gauss(0, noise)) for _ in range(2))
        return timed(5 * time * factor(point["seq_len"]), 9 * dense)

    return grid({"seq_len": range(count)}, figures)


def compare(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        command.main(list(arguments))
    return end.value.code, capsys.readouterr().out


@pytest.mark.parametrize(("count", "noise"), [(1, 0.004), (3, 0.004), (8, 0.03), (100, 0.2)])
def test_twins_raise_few_false_alarms(count, noise):
    found = Counter()
    for seed in range(0, 1200 // count, 2):
        found.update(words(noisy(count, noise, seed), noisy(count, noise, seed + 1)))
    assert found["faster"] + found["slower"] < 0.05 * found.total()


@pytest.mark.parametrize(("launches", "time"), [(2, 7), (3, 20), (200, 500)])
def test_the_gaps_between_launches_raise_few_false_alarms_and_hide_no_doubling(launches, time):
    def run(seed, factor=1):
        gaps = (launches - 1) * random.Random(seed).gauss(0, 0.2)
        *steady, last = noisy(12, 0.003, seed)
        return [*steady, last | timed(factor * time + gaps) | {"launches": launches}]

    found = Counter(words(run(seed), run(seed + 1))[-1] for seed in range(0, 400, 2))
    assert found["faster"] + found["slower"] < 0.05 * found.total()
    assert words(run(0), run(1, 2))[-1] == "slower"


@pytest.mark.parametrize("count", [1, 4, 40])
@pytest.mark.parametrize("every", [1, 2, 4])
def test_ten_percent_are_caught_in_some_points_or_in_all(count, every):
    a, b = noisy(count, 0.003, 0), noisy(count, 0.003, 1, lambda n: 1 if n % every else 1.1)
    assert words(a, b) == ["same" if n % every else "slower" for n in range(count)]
    assert words(b, a)[0] == "faster"


def test_what_cannot_be_told_is_ambiguous():
    a, slow = noisy(8, 0.003, 0), noisy(8, 0.003, 1, machine=1.3)
    assert set(words(a, slow)) == {"ambiguous"}
    assert set(words(a, [row | NO_BASELINE for row in slow])) == {"slower"}
    assert set(words(a, [row | {"baseline": "own"} for row in slow])) == {"slower"}
    assert set(words(a, [row | timed(10) | {"samples": 5} for row in a])) == {"ambiguous"}
    assert set(words(a, [row | timed(5.5, reach=0.2) for row in a])) == {"ambiguous"}
    assert set(words(a, a)) == {"same"}


def test_points_pair_by_their_keys_and_not_by_their_places():
    a = grid({"seq_len": [1, 2], "mask.sparsity": [0, 0.5]})
    b = grid({"mask.sparsity": [0.5, 0.0], "seq_len": [2, 3], "backend": ["triton"]})
    found = [(p.label, p.a and p.a["point"], p.b and p.b["point"]) for p in pairs(a, b)]
    assert found[2:5] == [
        ("seq_len=2 mask.sparsity=0", 2, 2),
        ("seq_len=2 mask.sparsity=0.5", 3, 0),
        ("seq_len=3 mask.sparsity=0.5", None, 1),
    ]
    both, default = grid({"measure.l2": ["warm", "cold"]}), grid({})
    assert [bool(p.b) for p in pairs(both, default, params={"measure.l2": "cold"})] == [False, True]
    small, large = grid({"seq_len": [1]}), grid({"seq_len": [2]})
    with pytest.raises(UsageError, match="seq_len is 1 in A, and 2 in B"):
        pairs(small, large)
    assert pairs(small, large, ["seq_len"])[0].b
    with pytest.raises(UsageError, match="--ignore seqlen"):
        pairs(small, large, ["seqlen"])


def test_formats_and_exit_codes_without_mlflow(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fault = failed("wrong_result", "a | b\x1b")
    before, after = (
        [timed(5), timed(5), timed(5), fault],
        [timed(5.01), timed(5.5), fault, timed(5)],
    )
    a, b, c = (
        written(tmp_path / name, grid({"seq_len": range(len(f))}, lambda p, f=f: f[p["seq_len"]]))
        for name, f in {"a": before, "b": after, "c": after[:2]}.items()
    )
    code, text = compare(capsys, a, b, "--format", "json")
    found = json.loads(text)
    assert (code, found["format_version"], found["regressions"]) == (1, 1, 2)
    assert [point["verdict"] for point in found["points"]] == ["same", "slower", "broken", "fixed"]
    assert found["points"][1]["change"] == pytest.approx(0.1)
    assert "versions and sources are unknown" in found["caveats"][0]
    assert r"| BROKEN | wrong_result: a \| b\x1b |" in compare(capsys, a, b, "--format=markdown")[1]
    assert [compare(capsys, a, c, "--threshold", t)[0] for t in ("9%", "0.11", "5")] == [1, 0, 2]
    code, text = compare(capsys, a, c, "--noise=20%")
    assert (code, "2 ambiguous, 2 only in A" in text) == (0, True)
    assert not (tmp_path / "mlflow.db").exists()


def test_long_values_are_cut_and_still_differ(tmp_path, capsys):
    paths = [f"/{'folder' * 20}/{layer}/{'file' * 20}.npy" for layer in ("first", "second")]
    folder = written(tmp_path / "a", grid({"mask.path": paths}))
    first, second = (s for s in compare(capsys, folder, folder)[1].splitlines() if "path=" in s)
    assert ("/first/" in first, "/second/" in second) == (True, True)
    assert len(first) < len(paths[0])


def test_versions_devices_and_sources_come_from_the_runs(tmp_path, capsys):
    for name, time in {"old": 5, "new": 6}.items():
        (workdir := tmp_path / name).mkdir()
        (workdir / "mlflow.db").write_bytes(empty_database())
        client = Client(workdir, "it")
        parent = client.add(records.record(name, "RUNNING", tags={records.SWEEP: "ab"}))
        params = {"op": "sddmm", "backend": "tvm", "device_model": f"{name} chip", "kernel.rows": 4}
        tags = {records.PARENT: parent, records.POINT: 0, "version.triton": name, "status": "ok"}
        files = {"kernel/kernel.py": f"a\n{name}\n".encode(), "kernel/kernel.cubin": name.encode()}
        metrics = {"time_us": time, "samples": 9}
        client.add(records.record("it", "FINISHED", params, tags, metrics, files=files))
        client.amend(parent, records.RunRecord("", "FINISHED"))
    code, text = compare(capsys, str(tmp_path / "old"), str(tmp_path / "new"), "--diff")
    assert code == 1
    for part in (
        "version.triton: old → new",
        "device_model: old chip → new chip",
        " a\n-old\n+new\n",
    ):
        assert part in text
    assert "cubin" not in text
    assert "kernel.rows" not in text


@pytest.mark.parametrize("busy", [{"time_us": None}, timed(50) | {"threads": 1}])
def test_a_point_from_a_busy_device_is_neither_slower_nor_broken(busy):
    idle = [row | {"threads": 2} for row in noisy(1, 0, 0)]
    disturbed = [row | busy | {"disturbed": True} for row in idle]
    assert words(idle, disturbed) == words(disturbed, idle) == ["ambiguous"]


def test_stored_attention_without_a_pass_pairs_only_with_a_forward_pass():
    stored = [row | {"op": "attention"} for row in noisy(2, 0, 0)]
    forward, backward = (
        [row | {"op.pass": own} for row in stored] for own in ("forward", "backward")
    )
    assert all(pair.a and pair.b for pair in pairs(stored, forward))
    with pytest.raises(UsageError, match=r"op\.pass is forward in A, and backward in B"):
        pairs(stored, backward)
