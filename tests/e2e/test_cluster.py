import os
import socket
from pathlib import Path

import pytest

from orchestrator.cluster.local import LocalNode
from tests.e2e.project import HERE, Project


@pytest.fixture
def address(tmp_path, monkeypatch):
    """A Ray cluster that the command didn't start."""
    before = dict(os.environ)
    monkeypatch.syspath_prepend(HERE / "guard")
    os.environ["GUARD_LOG"] = str(tmp_path / "head.log")
    head = LocalNode(cpus=2, gpus=[])
    try:
        yield head.address()
    finally:
        head.stop()
        os.environ.clear()
        os.environ.update(before)
    assert "outside" not in (tmp_path / "head.log").read_text()


def test_a_joined_cluster_overlaps_builds_and_times_alone(tmp_path, address):
    project = Project(tmp_path)
    log = tmp_path / "work.log"
    # More points than are in flight at once, so that builds and measurements compete.
    command = (
        "-m",
        "cluster=ray",
        "backend=logged",
        f"backend.log={log}",
        "seq_len=range(16,208,16)",
        "plan=tiles",
    )
    outcome = project.run(*command, env={"RAY_ADDRESS": address})
    assert (outcome.code, outcome.stderr, outcome.column("status")) == (0, "", ["ok"] * 12)

    records = [line.split(maxsplit=3) for line in log.read_text().splitlines()]
    assert {home for *_, home in records} == {str(Path.home())}
    compiles = [(float(a), float(b)) for what, a, b, _ in records if what == "compile"]
    calls = [float(a) for what, a, *_ in records if what == "call"]
    assert len(compiles) == 12
    assert any(a < c < b for a, b in compiles for c, _ in compiles)
    assert not any(a < call < b for a, b in compiles for call in calls)

    again = project.run(*command, f"cluster.address='{address}'")
    assert again.column("cached") == [True] * 12

    refused = project.run("cluster=ray", env={"RAY_ADDRESS": address, "RAY_AUTH_TOKEN": "wrong"})
    assert refused.code == 2
    assert f"error: cannot join Ray at {address}" in refused.stderr


def test_an_address_where_nothing_answers(tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Bound and not listening.
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        outcome = Project(tmp_path).run("cluster=ray", f"cluster.address='{address}'")
    assert outcome.code == 2
    assert outcome.stderr.startswith(f"error: no Ray cluster answers at {address}")
