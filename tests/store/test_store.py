import dataclasses
import shutil
import time
from pathlib import Path

import pytest

from orchestrator.search.base import Verdict
from orchestrator.store.epochs import Epoch
from orchestrator.store.store import Store, write_entries
from tests.store import samples


def test_records_come_back_as_they_were(tmp_path):
    store = Store(tmp_path, pytest.fail)
    assert store.build("aa") is store.measurement("aa") is store.verdict("aa") is None
    samples.fill(store)
    assert samples.is_whole(store)
    assert [type(value) for value in store.verdict("dd").winner.params.values()] == [
        int,
        float,
        str,
    ]


@pytest.mark.parametrize("writers", [1, 3])
def test_deferred_records_are_read_from_memory_until_a_writer_has_them(tmp_path, writers):
    store, other = Store(tmp_path, pytest.fail), Store(tmp_path, pytest.fail)
    store.defers_writes = True
    samples.fill(store)
    assert (samples.is_whole(store), other.verdict("dd")) == (True, None)
    with store.deferred(writers) as shares:
        store.put_build("late", samples.BUILD)
        assert [write_entries(share) for share in shares] == [set()] * len(shares)
    assert (samples.is_whole(other), other.build("late")) == (True, None)
    store.write_deferred()
    assert other.build("late") == samples.BUILD


def test_format_1_opens():
    assert samples.is_whole(Store(Path(__file__).parent, pytest.fail))


def test_no_cut_and_no_flipped_bit_gives_a_wrong_record(tmp_path):
    warnings = []
    store = Store(tmp_path, warnings.append)
    store.put_build("aa", samples.BUILD)
    (path,) = tmp_path.rglob("*.zip")
    whole = path.read_bytes()
    for place in range(len(whole)):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        for content in (whole[:place], flipped):
            path.write_bytes(content)
            assert store.build("aa") in (None, samples.BUILD)
    assert len(warnings) >= len(whole)


def test_an_entry_under_another_key_is_a_miss(tmp_path):
    store = Store(tmp_path, lambda message: None)
    store.put_measurement("aa1", samples.MEASUREMENT)
    (path,) = tmp_path.rglob("*.zip")
    shutil.copy(path, path.with_stem("aa2"))
    assert store.measurement("aa2") is None


def test_a_failed_write_warns_and_keeps_the_old_entry(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    warnings = []
    store = Store(tmp_path, warnings.append)
    store.put_build("aa", samples.BUILD)
    monkeypatch.setattr(Path, "replace", full)
    store.put_build("aa", samples.FAILURE)
    assert "No space left on device" in warnings[0]
    assert store.build("aa") == samples.BUILD
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["aa.zip"]


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("mode", ["use", "retry"])
def test_a_noisy_time_stays_cached_until_a_retry(tmp_path, noisy, mode):
    store, timing = Store(tmp_path, pytest.fail), dataclasses.replace(samples.TIMING, noisy=noisy)
    steady = dataclasses.replace(timing, noisy=False)
    store.put_measurement("aa", dataclasses.replace(samples.MEASUREMENT, outcomes=(steady, timing)))
    store.put_verdict("aa", Verdict(samples.Trial(steady, timing)))
    store.epoch = Epoch(mode, time.time_ns() + 10**9) if mode == "retry" else Epoch()
    is_kept = not (noisy and mode == "retry")
    assert (bool(store.measurement("aa")), bool(store.verdict("aa"))) == (is_kept, is_kept)
