from contextlib import ExitStack

import pytest

from orchestrator.executors import locks


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(locks.FOLDER_VARIABLE, str(tmp_path))


def gets(waiter):
    return next(waiter, "got it") == "got it"


@pytest.mark.parametrize("first", [None, "cpu", "GPU-1"])
@pytest.mark.parametrize("second", [None, "cpu", "GPU-1", "GPU-2"])
def test_who_may_run_beside_whom(first, second):
    clash = "cpu" in (first, second) or (first and first == second)
    with ExitStack() as one, ExitStack() as other:
        assert gets(locks.Locks().acquire(first, one))
        waiter = locks.Locks().acquire(second, other)
        assert gets(waiter) != bool(clash)
        one.close()
        assert gets(waiter)


def test_a_missing_folder_is_made_and_an_impossible_one_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(locks.FOLDER_VARIABLE, "~/not/yet")
    with ExitStack() as held:
        assert gets(locks.Locks().acquire("cpu", held))
        assert (tmp_path / "not/yet/kernelsweep-cpu.lock").exists()
        for folder, message in {"/dev/null/x": "cannot lock in", "here": "a full path"}.items():
            monkeypatch.setenv(locks.FOLDER_VARIABLE, folder)
            with pytest.raises(OSError, match=message):
                gets(locks.Locks().acquire("cpu", held))


def test_builds_that_come_later_wait_behind_a_timing():
    with ExitStack() as build, ExitStack() as timing, ExitStack() as later:
        assert gets(locks.Locks().acquire(None, build))
        waiters = locks.Locks().acquire("cpu", timing), locks.Locks().acquire(None, later)
        assert list(map(gets, waiters)) == [False, False]
        build.close()
        assert list(map(gets, waiters)) == [True, False]
