"""A rule gives the mask that it would give if it were asked for each element alone."""

import random

import numpy as np
import pytest

from orchestrator.masks.mask import Stack
from orchestrator.masks.rules import Rule, evaluate
from orchestrator.util.errors import UsageError

SHAPE, HEADS = (40, 48), 3


def evaluated(function, shape=SHAPE, **args):
    mask = evaluate(Rule(function, args), shape, (4, 4), Stack(heads=HEADS))
    return np.broadcast_to(mask.dense(), (HEADS, *shape))


def moves_both(head, i, j):
    i -= 2
    j += 5
    return (j <= i) & (i - j < 8 * (head + 1))


def grows_an_axis(head, i, j):
    j -= i
    return abs(j) < 3


def whole_for_one_head(head, i, j):
    return True if head == 1 else abs(i - j) < 3


def asks_for_the_head_late(head, i, j):
    return bool(i == 12 and j > head)


@pytest.mark.parametrize(
    "function",
    [
        moves_both,
        grows_an_axis,
        whole_for_one_head,
        asks_for_the_head_late,
        lambda head, i, j: np.any([abs(i - j) < 4, (j < 2) & (i >= 0)]),
        lambda head, i, j: np.array_equal(i // 4, j // 4),
        lambda head, i, j: (head in np.array([1])) | (j <= i),
        lambda head, i, j: (i ^ j).bit_count() < 2,
        lambda head, i, j: j < 7,
        lambda head, i, j: head == 0,
    ],
)
def test_as_for_plain_integers(function, monkeypatch):
    monkeypatch.setattr("orchestrator.masks.build._STRIP_ELEMENTS", 400)
    expected = [function(*place) for place in np.ndindex(HEADS, *SHAPE)]
    assert evaluated(function).ravel().tolist() == expected


@pytest.mark.parametrize("kind", [int, np.asarray])
def test_a_rule_cannot_spoil_its_keyword_arguments(kind):
    def band(head, i, j, widths):
        return abs(kind(i) - j) < widths.pop() + 0 * head

    widths = [1, 3]
    assert (evaluated(band, widths=widths) == evaluated(lambda _, i, j: abs(i - j) < 3)).all()
    assert widths == [1, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda head, i, j, coin, dice: coin.random() < 0.1,
        lambda head, i, j, coin, dice: dice.random(1) < 0.1,
        lambda head, i, j, coin, dice: (j >= 0) & (i >= 0) & (coin.random() < 0.1),
        lambda head, i, j, coin, dice: (j + i + head >= 0) & (coin.random() < 0.1),
        lambda head, i, j, coin, dice: dice.random(np.shape(i + j)) < 0.1,
        lambda head, i, j, coin, dice: np.random.default_rng(0).random(np.shape(i + j)) < 0.1,
    ],
)
def test_a_random_rule_draws_for_each_element(function):
    coin, dice = random.Random(0), np.random.default_rng(0)
    kept = evaluated(lambda *place: function(*place, coin, dice))
    assert kept.mean(axis=(1, 2)) == pytest.approx([0.1] * HEADS, abs=0.03)
    assert kept.mean(axis=2).max() < 0.5


def test_a_rule_for_arrays_may_use_their_size_and_is_not_called_for_each_element(monkeypatch):
    monkeypatch.setattr("orchestrator.masks.rules._MOST_SCALAR_CALLS", 0)
    assert (evaluated(lambda _, i, j: j > j.max() - 2) == (np.arange(48) > 45)).all()
    assert evaluated(lambda _, i, j: j <= i, shape=(1, 1)).all()


@pytest.mark.parametrize(
    ("function", "side", "cause"),
    [
        (lambda _, i, j: np.any([abs(i - j) < 2, j < i - 30]) & (j <= i), 40, "other elements"),
        (lambda _, i, j: (j <= i).any(), 40, "one answer for a whole grid"),
        (lambda _, i, j: (j <= i)[:2], 40, r"has the shape \(2, 40\)"),
        (lambda _, i, j: 0 if i < 5 else 0.5, 40, "should return true or false"),
        (lambda _, i, j: True, 2**13, "return an array"),
    ],
)
def test_what_cannot_be_trusted_is_refused(function, side, cause):
    with pytest.raises(UsageError, match=cause):
        evaluated(function, (side, side))
