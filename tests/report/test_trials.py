import csv
import json

from orchestrator.engine.result import Solution
from orchestrator.measure.records import Timing
from orchestrator.report.trials import progress, trial_files
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from orchestrator.util.errors import Failure, Status
from tests import support

FAILURES = [status for status in Status if status is not Status.OK]


def result(*outcomes, screened=True):
    trials = [
        Trial(
            Failure(o, 'a, "cause"\nof two lines')
            if o in FAILURES
            else Timing((o, o), (o, o), "clock", False, 0, 0, 0),
            params={"n": n},
            plan="tiles",
            candidate_key=str(n),
            screened=screened,
        )
        for n, o in enumerate(outcomes)
    ]
    return Solution(support.problem(), None, None, Verdict(trials[0], tuple(trials)))


def test_the_table_has_each_failure_with_its_cause():
    text = trial_files(result(*FAILURES, 5.0))["trials.csv"].decode()
    lines = list(csv.DictReader(text.splitlines(keepends=True)))
    assert [line["status"] for line in lines] == [*FAILURES, "ok"]
    assert [line["error"] for line in lines] == ['a, "cause"\nof two lines'] * len(FAILURES) + [""]


def test_t4_has_the_required_fields_and_milliseconds():
    t4 = json.loads(trial_files(result(*FAILURES, 250.0))["trials.t4.json"])
    *failed, good = t4["results"]
    assert (t4["schema_version"], t4["metadata"]) == ("1.0.0", {"timeunit": "milliseconds"})
    assert all(
        {"configuration", "times", "invalidity", "correctness"} <= r.keys() for r in t4["results"]
    )
    assert {r["invalidity"] for r in failed} == {
        "constraints",
        "compile",
        "runtime",
        "timeout",
        "correctness",
    }
    assert (good["invalidity"], good["times"]["runtimes"]) == ("correct", [0.25, 0.25])
    assert good["measurements"] == [{"name": "time", "value": 0.25, "unit": "ms"}]


def test_progress_starts_with_the_first_kernel_that_ran_and_only_a_search_has_files():
    done = result(Status.TIMEOUT, 9.0, 12.0, Status.WRONG_RESULT, 4.0)
    assert progress(done)["best_time_us"] == [(2, 9), (3, 9), (4, 9), (5, 4)]
    assert (
        trial_files(result(1.0, 2.0, screened=False)) == progress(result(1.0, screened=False)) == {}
    )
