"""Masks stay exact by element through everything that is done to them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks import algebra, build
from orchestrator.masks.compound import Intersection, PerHead, Union
from orchestrator.masks.function import Function
from orchestrator.masks.mask import Stack
from orchestrator.masks.token_patterns import Causal
from orchestrator.util.errors import UsageError
from tests import products

shapes = st.tuples(st.integers(1, 40), st.integers(1, 40))
blocks = st.tuples(st.integers(1, 12), st.integers(1, 12))
drawn = products.masks.filter(bool)


def holds(mask, array):
    """It has these elements, in the form that any other way of making it gives."""
    assert (mask.dense() == array).all()
    assert mask.density == pytest.approx(array.mean())
    again = build.from_strips(mask.shape, mask.block, len(array), lambda h, rows: array[h, rows])
    assert mask.key == again.key


@given(shapes, blocks, drawn, drawn)
def test_unions_intersections_and_layouts_by_head(shape, block, a, b):
    x, y = (np.broadcast_to(part.array(shape, block, 3), (3, *shape)) for part in (a, b))
    holds(a.mask(shape, block, Stack(heads=3)), x)
    holds(algebra.inverted(a.mask(shape, block, Stack(heads=3))), ~x)
    holds(Union(a=a, b=b).mask(shape, block, Stack(heads=3)), x | y)
    holds(Intersection(a=a, b=b).mask(shape, block, Stack(heads=3)), x & y)
    holds(PerHead(a=a, b=b).mask(shape, block, Stack(heads=3)), np.stack([x[0], y[1], x[2]]))
    assert (algebra.transposed(a.mask(shape, block, Stack(heads=3))).dense() == x.mT).all()


@given(shapes, blocks, blocks, st.integers(0, 9))
def test_a_layout_keeps_its_elements_in_blocks_of_any_size(shape, block, unit, seed):
    layout = np.random.default_rng(seed).random((2, 40, 40)) < 0.5
    array = np.kron(layout, np.ones(unit, dtype=bool))[:, : shape[0], : shape[1]]
    holds(build.from_layout(shape, block, layout, unit), array)
    holds(build.from_entries(shape, block, *np.nonzero(array[0])), array[:1])


@given(products.cases)
def test_the_share_of_useful_work_is_exact(case):
    w, i, o = case.arrays()
    problem = case.problem()
    assert problem.useful_share == pytest.approx(((w * 1.0 @ i) * o).mean() / case.size[2])
    assert problem.density == pytest.approx(w.mean() * i.mean() * o.mean())


def test_too_many_partly_filled_blocks_are_refused_before_they_are_made():
    with pytest.raises(UsageError, match="partly filled blocks"):
        Causal(offset=0).mask((2**18, 2**18), (4096, 4096))


RULES = """import numpy as np
def arrays(head, i, j, reach=2):
    return np.abs(i - j) < reach + head

def shared(head, i, j):
    return i >= j

def branches_on_the_head(head, i, j):
    return i >= j if head % 2 else i <= j

def plain_python(head, i, j):
    return head == 0 or (i > 2 and j > 3)

def raises(head, i, j):
    return missing

def scores(head, i, j):
    return (i - j) * 0.5
"""


@pytest.fixture
def rule(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    return lambda name, unit="element", **args: Function(
        function=f"{tmp_path}/rules.py:{name}", unit=unit, args=args
    )


@pytest.mark.parametrize("name", ["arrays", "shared", "branches_on_the_head", "plain_python"])
def test_a_users_function_in_any_style(rule, name):
    exec(RULES, scope := {})
    expected = np.fromfunction(np.vectorize(scope[name]), (3, 9, 11), dtype=int)
    holds(rule(name).mask((9, 11), (4, 4), Stack(heads=3)), expected)
    by_block = rule(name, "block").mask((18, 22), (2, 2), Stack(heads=3))
    assert (by_block.blocks == expected).all()


def test_a_function_takes_arguments(rule):
    assert rule("arrays", reach=1).mask((8, 8), (4, 4)).density == 1 / 8


@pytest.mark.parametrize(
    ("name", "side", "cause"),
    [
        ("raises", 8, "rules.py:raises, line 15: NameError"),
        ("scores", 8, "should return true or false"),
        ("absent", 8, "has no function absent"),
        ("plain_python", 2**14, "write it for NumPy arrays"),
    ],
)
def test_a_faulty_function_gets_its_cause(rule, name, side, cause):
    with pytest.raises(UsageError, match=cause):
        rule(name).mask((side, side), (16, 16), Stack(heads=2))
