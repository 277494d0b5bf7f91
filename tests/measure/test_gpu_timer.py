import dataclasses

import pytest

from orchestrator.backends.library.backend import Library
from orchestrator.measure.clocks import is_steady, is_throttled
from orchestrator.measure.records import Timing
from orchestrator.measure.trace import Activity, spans_between_markers
from tests import support

FLUSH, HOLD, END = Activity(0, 30, False), Activity(31, 100, True), Activity(120, 121, True)


def later(activities, by):
    return [Activity(a.start_us + by, a.end_us + by, a.is_marker) for a in activities]


def test_a_span_covers_all_launches_and_their_gaps_but_not_the_flush():
    call = [FLUSH, HOLD, Activity(102, 105, False), Activity(107, 112, False), END]
    overlapping = [FLUSH, HOLD, Activity(102, 118, False), Activity(104, 106, False), END]
    assert spans_between_markers(reversed(call + later(overlapping, 200))) == [10, 16]


@pytest.mark.parametrize("lost", [1, 2, 3, 5, 6, 7])
def test_a_trace_that_lost_a_record_gives_too_few_spans(lost):
    call = [FLUSH, HOLD, Activity(102, 105, False), END]
    trace = call + later(call, 200)
    del trace[lost]
    assert len(spans_between_markers(trace)) < 2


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
