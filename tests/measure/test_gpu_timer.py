import dataclasses

import pytest

from orchestrator.backends.library.backend import Library
from orchestrator.measure.nvml import is_steady, is_throttled
from orchestrator.measure.records import Timing
from orchestrator.measure.trace import Activity, spans_between_markers
from tests import support

FLUSH, HOLD, END = Activity(0, 30, "fill"), Activity(31, 100, "spin"), Activity(120, 121, "spin")
GEMM, MEMSET = "gemm", "Memset (Device)"


def two_calls(*work):
    call = [FLUSH, HOLD, *(Activity(*activity) for activity in work), END]
    return call + [Activity(a.start_us + 200, a.end_us + 200, a.name) for a in call]


@pytest.mark.parametrize(
    ("work", "span"),
    [
        ([(102, 105, GEMM), (107, 112, GEMM)], 10),
        ([(102, 118, GEMM), (104, 106, GEMM)], 16),
        ([(102, 103, MEMSET), (105, 112, GEMM), (113, 115, GEMM)], 11),
        ([(102, 110, GEMM), (103, 104, MEMSET), (111, 112, GEMM)], 10),
        ([(102, 106, MEMSET), (104, 112, GEMM)], 10),
    ],
    ids=["gap", "overlap", "gap after a memset", "hidden memset", "overlapping memset"],
)
def test_a_span_covers_all_launches_but_not_the_flush(work, span):
    assert spans_between_markers(reversed(two_calls(*work)), "spin") == [span, span]


@pytest.mark.parametrize("lost", [1, 2, 3, 5, 6, 7])
def test_a_trace_that_lost_a_record_gives_too_few_spans(lost):
    trace = two_calls((102, 105, GEMM))
    del trace[lost]
    assert len(spans_between_markers(trace, "spin")) < 2


def test_the_clock_must_stand_still_for_a_while():
    assert not is_steady([1980, 1980])
    assert not is_steady([345, 1200, 1980, 1980, 1980])
    assert is_steady([345, 1980, 1980, 1965, 1980])


def test_throttling_is_a_slowdown_or_a_fallen_clock():
    assert not is_throttled(1950, reasons=0x04, settled_mhz=1980)
    assert is_throttled(1500, reasons=0x04, settled_mhz=1980)
    assert is_throttled(1980, reasons=0x40, settled_mhz=1980)
    assert not is_throttled(0, reasons=0, settled_mhz=0)  # NVML won't tell.


@pytest.mark.gpu
@pytest.mark.parametrize(("asked", "used"), [("auto", "trace"), ("events", "events")])
@pytest.mark.parametrize("l2", ["cold", "warm"])
def test_each_timer_gives_samples(asked, used, l2):
    problem, device = support.problem(dtype="float16"), support.gpu()
    settings = support.QUICK.model_copy(update={"timer": asked, "l2": l2})
    (timing,) = support.outcomes(
        problem, device, support.library(problem, device), settings=settings
    )
    assert timing.timer == used
    assert min(timing.samples_us) > 0


class Waiting(Library):
    def prepare(self, build, problem, device, buffers):
        call = super().prepare(build, problem, device, buffers)
        return lambda: call().sum().item()


@pytest.mark.gpu
def test_a_call_that_waits_for_the_device_is_flagged():
    problem, device = support.problem(), support.gpu()
    entry = dataclasses.replace(support.library(problem, device), backend=Waiting())
    (timing,) = support.outcomes(problem, device, entry)
    assert isinstance(timing, Timing)
    assert timing.noisy
    assert timing.dropped == len(timing.samples_us)
