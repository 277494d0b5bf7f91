import subprocess
import sys

import pytest

IMPORT = "import triton.language"
SPARE = "from orchestrator.util.imports import freeze_objects; freeze_objects()"


@pytest.mark.parametrize(
    ("steps", "code", "last_words"),
    [
        ((IMPORT, SPARE), 0, []),
        ((SPARE, IMPORT, SPARE, "raise SystemExit(2)"), 2, []),
        ((IMPORT, SPARE, "raise LookupError"), 1, ["LookupError"]),
    ],
)
def test_no_way_of_ending_makes_triton_report_leaks(steps, code, last_words):
    done = subprocess.run([sys.executable, "-c", "\n".join(steps)], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1:]) == (code, last_words)
