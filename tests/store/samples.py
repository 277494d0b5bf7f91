"""The records that tests/store/v1 holds. That folder is never rewritten."""

from orchestrator.measure.records import Measurement, Timing
from orchestrator.runtime.build import Build, Launch, Manifest
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from orchestrator.store.store import TrialRecord
from orchestrator.store.winners import Winner
from orchestrator.util.errors import Failure, Status

FAILURE = Failure(Status.COMPILE_ERROR, "line 3: µ?", "the log")
TIMING = Timing((1.5, 0.1 + 0.2, 2.0), (0.3, 2.0), "trace", True, 4, 2e-4, 0.5)
LAUNCHES = (Launch("a", ("W", "O"), (9, 1, 1), (64, 1, 1), 1024), Launch("b", ()))
BUILD = Build(Manifest("k.bin", LAUNCHES, {"a": {"registers": 40}}), {"k.bin": bytes(range(256))})
MEASUREMENT = Measurement("m1", "node", "2026-12-25T00:00:00+00:00", (TIMING, FAILURE))
WINNER = Trial(
    TIMING, TIMING, {"i": 1, "f": 2.0, "s": "3"}, "tiles", {"tiles": 2}, 1.0, "c", "b", "m1"
)
VERDICT = Verdict(WINNER, (Trial(FAILURE), WINNER))
SCREENED = Trial(TIMING, None, {"flag": True, "i": 1}, "tiles", screened=True, seconds=0.25)
STUDY = [TrialRecord("p", {}, SCREENED), TrialRecord("p", {"i": 2}, Trial(FAILURE))]
BEST = Winner({"device": "d", "dtype": "float16", "problem": "x"}, {"m": 8}, "tiles", {"i": 1}, 2.5)


def fill(store):
    store.put_study("ee", STUDY)
    store.put_winner("ff", "1", BEST)
    store.put_build("aa", BUILD)
    store.put_build("bb", FAILURE)
    store.put_measurement("cc", MEASUREMENT)
    store.put_verdict("dd", VERDICT)


def is_whole(store):
    found = store.build("aa"), store.build("bb"), store.measurement("cc"), store.verdict("dd")
    searches = store.study("ee"), store.winners("ff")
    return (found, searches) == ((BUILD, FAILURE, MEASUREMENT, VERDICT), (STUDY, [BEST]))
