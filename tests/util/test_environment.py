import ast
import itertools
import os
import pickle
import sys
import threading
import time
from contextlib import closing

import pytest

from orchestrator.engine.jobs import Job
from orchestrator.executors.sandbox import Sandbox
from orchestrator.util.environment import copy_of_environment
from tests.e2e.project import ROOT


@pytest.fixture
def changing_variables():
    """Another thread adds and removes them all the time, as imports of Ray and TVM do once."""
    ended, interval = threading.Event(), sys.getswitchinterval()

    def change():
        names = [f"CHANGING_{number}" for number in range(300)]
        for name in itertools.takewhile(lambda _: not ended.is_set(), itertools.cycle(names)):
            if os.environ.pop(name, None) is None:
                os.environ[name] = "1"
            time.sleep(0)
        for name in names:
            os.environ.pop(name, None)

    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=change)).start()
    yield
    ended.set()
    thread.join()
    sys.setswitchinterval(interval)


def test_a_copy_has_all_variables_that_stay(request):
    staying = dict(os.environ)
    request.getfixturevalue("changing_variables")
    assert all(staying.items() <= copy_of_environment().items() for _ in range(1000))


def test_processes_start_while_variables_change(changing_variables):
    job = Job("measure", pickle.dumps(os.getpid), 60, {})
    with closing(Sandbox()) as sandbox:
        for _ in range(200):
            with closing(sandbox.follow(job)) as steps:  # Closing it ends the process.
                assert next(steps) is None
        assert sandbox.run(job) != os.getpid()


def test_no_child_inherits_the_variables():
    calls = {
        f"{path}:{node.lineno}": [keyword.arg for keyword in node.keywords]
        for path in (ROOT / "orchestrator").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("subprocess.")
    }
    assert calls
    assert [place for place, keywords in calls.items() if "env" not in keywords] == []
