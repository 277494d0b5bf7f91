import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.sweeps.constraints import Constraint
from orchestrator.util.errors import UsageError

POINT = {"seq_len": 64, "block": 16, "mask": "stride", "mask.global": 1, "op.kv_heads": None}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("8 <= block < seq_len / 4", False),
        ("mask.global == 1 and mask in ['fixed', 'stride']", True),
        ("mask != 'random' or mask.sparsity > 0.5", True),
        ("op.kv_heads == null and not false", True),
        ("mask == \"a.b or 'c'\"", False),
        ("max(block, 2**5) >= 3.2e1 if seq_len else false", True),
    ],
)
def test_keys_texts_and_short_cuts(text, holds):
    assert Constraint(text).holds(POINT.__getitem__) is holds


@pytest.mark.parametrize(
    "text",
    [
        "",
        "block = 4",
        "block",
        "blok > 1",
        "block / 0 > 1",
        "mask > 1",
        "9 ** 9 ** 9 ** 9 > 1",
        "mask * 99999999999 == 1",
        "open('x') == 1",
        "min(block, key=mask) == 1",
        "(1).real == 1",
        "[b for b in mask] == 1",
        "min == 1",
        "(" * 500,
    ],
)
def test_all_else_is_bad_input(text):
    with pytest.raises(UsageError, match=r"sweep\.where="):
        Constraint(text).holds(POINT.__getitem__)


def joined(parts, signs):
    return st.tuples(parts, st.sampled_from(signs.split()), parts).map(lambda t: f"({' '.join(t)})")


NUMBERS = st.recursive(st.sampled_from(["a", "b", "-a", "3"]), lambda n: joined(n, "+ - *"))
TRUTHS = st.recursive(joined(NUMBERS, "< <= == != >"), lambda t: joined(t, "and or"), max_leaves=4)


@given(TRUTHS, st.integers(-9, 9), st.integers(-9, 9))
def test_it_agrees_with_python(text, a, b):
    assert Constraint(text).holds({"a": a, "b": b}.__getitem__) == eval(text)
