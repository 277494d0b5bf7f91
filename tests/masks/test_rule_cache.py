"""A rule's mask is reused only while nothing that it could depend on has changed."""

import time

import numpy as np
import pytest

from orchestrator.masks import flex, function, rules
from orchestrator.masks.function import Function, cache_masks_in
from orchestrator.masks.mask import Stack
from orchestrator.store.store import Store
from orchestrator.util import caches

HEAD = """
import dataclasses, functools, math, os, pathlib, random, time
import numpy as np
import torch
import sizes
from numpy.random import rand
from sizes import WIDTH, width_of
from torch.nn.attention.flex_attention import and_masks
HERE = pathlib.Path(__file__).parent
FILE = str(HERE / "width.txt")
READ = int(np.loadtxt(FILE))
TABLE, RNG, COUNT = torch.full((99,), READ), np.random.default_rng(0), [0]

@functools.cache
def remembered():
    return READ

@dataclasses.dataclass
class Band:
    width: int
    def __call__(self, head, i, j):
        return abs(i - j) < self.width

def counted():
    COUNT[0] += 1
    return 3

def imported():
    import late
    return late.WIDTH
"""
SIZES = "import pathlib\nWIDTH = {}\ndef width_of(head):\n    return {}\n"
THREE = "rule = lambda head, i, j: abs(i - j) < "


@pytest.fixture
def run(tmp_path, monkeypatch):
    """As a new process would. It gives the band's width, and whether the rule was evaluated."""
    monkeypatch.setattr(function, "_WORTH_CACHING", 0)
    evaluated = []
    for module in (rules, flex):
        monkeypatch.setattr(
            module, "evaluate", lambda *a, f=module.evaluate: evaluated.append(1) or f(*a)
        )

    def run(text, width=3, side=20, stack=(1, 1), first=0, **args):
        (tmp_path / "width.txt").write_text(str(width))
        for name in ("sizes", "late"):
            (tmp_path / f"{name}.py").write_text(SIZES.format(width, width))
        (tmp_path / "rules.py").write_text(HEAD + text.replace("LITERAL", str(width)))
        caches.forget()
        evaluated.clear()
        cache_masks_in(Store(tmp_path / "cache", pytest.fail))
        source = Function(function=f"{tmp_path}/rules.py:rule", unit="element", args=args)
        mask = source.from_row(first, (side, side), (4, 4), Stack(*stack))
        return int(mask.dense()[0, 0].sum()), bool(evaluated)

    yield run
    caches.forget()


@pytest.mark.parametrize(
    "text",
    [
        THREE + "LITERAL",
        THREE + "WIDTH",
        THREE + "READ",
        THREE + "width_of(head)",
        THREE + "remembered()",
        THREE + "math.floor(np.sqrt(READ * READ))",
        "rule = lambda head, i, j, width=READ: np.abs(i - j) < width",
        "rule = Band(READ)",
        "rule = Band(READ).__call__",
        "rule = functools.partial(lambda w, head, i, j: abs(i - j) < w, READ)",
        "rule = and_masks(lambda b, h, q, k: (q - k).abs() < TABLE[q])",
        "rule = lambda: lambda b, h, q, k, w=int(np.loadtxt(FILE)): torch.abs(q - k) < w",
    ],
)
def test_a_rule_is_cached_until_its_code_or_its_values_change(run, text):
    assert [run(text, width) for width in (3, 3, 5, 3)] == [
        (3, True),
        (3, False),
        (5, True),
        (3, False),
    ]


def test_arguments_and_sizes_count(run):
    text = "rule = lambda head, i, j, w: abs(i - j) < w"
    assert run(text, w=2) == (2, True)
    assert run(text, w=2) == (2, False)
    for change in ({"w": 4}, {"side": 21}, {"stack": (1, 2)}, {"first": 1}):
        assert run(text, **{"w": 2} | change)[1]


@pytest.mark.parametrize(
    "width",
    [
        "int(open(FILE).read())",
        "int((HERE / 'width.txt').read_text())",
        "np.loadtxt(FILE)",
        "getattr(np, 'loadtxt')(FILE)",
        "int(os.environ.get('WIDTH', 3))",
        "3 + 0 * time.time()",
        "3 + 0 * random.random()",
        "3 + 0 * rand()",
        "3 + 0 * np.random.default_rng().random()",
        "3 + 0 * RNG.random()",
        "3 + 0 * torch.rand(()).item()",
        "3 + 0 * torch.zeros(()).uniform_().item()",
        "counted()",
        "imported()",
    ],
)
def test_a_rule_that_reads_anything_else_or_draws_is_not_cached(run, width):
    assert [run(THREE + width) for _ in range(2)] == [(3, True)] * 2


def test_a_damaged_entry_is_made_again(run, tmp_path, monkeypatch):
    run(THREE + "3")
    (entry,) = (tmp_path / "cache").rglob("*.zip")
    entry.write_bytes(entry.read_bytes()[:-40])
    monkeypatch.setattr(pytest, "fail", lambda warning: None)
    assert run(THREE + "3") == (3, True)


@pytest.mark.parametrize(
    "rule",
    [
        lambda head, i, j: (i * j + head) % 7 < 3,
        lambda head, i, j: j > j.max() - 2,
        lambda head, i, j: np.arange(j.size) < i,
        lambda head, i, j: (j <= i) & (time.sleep(0.001 * (i.min() % 3)) is None),
    ],
)
def test_tiles_and_threads_give_what_whole_rows_do(rule, monkeypatch):
    def evaluated(is_pure):
        arguments = (90, 301), (4, 16), Stack(heads=2), 5, lambda: is_pure
        return rules.evaluate(rules.Rule(rule, {}), *arguments).key

    plain = evaluated(False)
    monkeypatch.setattr(rules, "_TILE_ELEMENTS", 500)
    monkeypatch.setattr(rules, "_TILED_STRIP_ELEMENTS", 3000)
    assert evaluated(True) == plain
