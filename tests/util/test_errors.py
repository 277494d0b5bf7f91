import pytest

from orchestrator.util.errors import Status, failure_of


@pytest.mark.parametrize(
    ("text", "status", "transient"),
    [
        ("ld: final link failed: No space left on device", Status.COMPILE_ERROR, True),
        ("Compilation error:\nld: Disk quota exceeded", Status.COMPILE_ERROR, True),
        ("CUDA_ERROR_OUT_OF_MEMORY", Status.OUT_OF_MEMORY, True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", Status.OUT_OF_MEMORY, True),
        ("undefined symbol", Status.COMPILE_ERROR, False),
        ("", Status.COMPILE_ERROR, False),
    ],
)
def test_a_machine_that_ran_short_is_never_held_against_a_kernel(text, status, transient):
    failure = failure_of(RuntimeError(text), Status.COMPILE_ERROR)
    assert (failure.status, failure.transient) == (status, transient)
