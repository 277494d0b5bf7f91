import os
import shutil
import time

import pytest

from orchestrator.cli import cache as command
from orchestrator.store.store import FOLDER, Store
from orchestrator.util.errors import Failure, Status, UsageError


@pytest.fixture
def cache(tmp_path, capsys):
    """Pictures 0 to 3, last used so many days ago, a failure and a damaged entry."""
    store = Store(tmp_path / FOLDER, lambda message: None)
    for days in range(4):
        store.put_picture(f"aa{days}", os.urandom(10_000))
        os.utime(store.root / f"plans/aa/aa{days}.zip", (time.time() - days * 86400 - 60,) * 2)
    store.put_build("failed", Failure(Status.COMPILE_ERROR, "no"))
    shutil.copy(store.root / "plans/aa/aa0.zip", store.root / "plans/aa/aabroken.zip")

    def run(*arguments):
        command.main([*arguments, f"workdir={tmp_path}"])
        return capsys.readouterr().out, {path.stem for path in store.root.rglob("*.zip")}

    run.store = store
    return run


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ("", "aa0 aa1 aa2 aa3 failed aabroken"),
        ("prune --all --dry-run", "aa0 aa1 aa2 aa3 failed aabroken"),
        ("prune", "aa0 aa1 aa2 aa3 failed"),
        ("prune --failures", "aa0 aa1 aa2 aa3"),
        ("prune --older-than 2d", "aa0 aa1 failed"),
        ("prune --max-size 35k", "aa0 aa1 aa2 failed"),
        ("prune --all --kind plans", "failed"),
    ],
)
def test_what_goes(cache, arguments, kept):
    text, left = cache(*arguments.split())
    assert left == set(kept.split())
    assert f"all {len(left)} " in " ".join(text.split())


def test_a_sweeps_reading_counts_as_a_use_and_prunings_does_not(cache):
    cache("prune")
    assert cache.store.picture("aa3")
    assert cache("prune", "--older-than=1d")[1] == {"aa0", "aa3", "failed"}


def test_nothing_goes_without_the_word_prune(cache):
    with pytest.raises(UsageError, match="prune"):
        cache("--older-than=0")
