"""A callable's key follows its code and what it captures, and nothing else."""

import functools
import math
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.util import caches
from orchestrator.util.callables import pickled
from orchestrator.util.errors import UsageError
from tests.e2e.project import ROOT


def key(function):
    return pickled(function, "it").key


def defined(source, file="<cell>"):
    """As a notebook's cell defines it."""
    names = {"__name__": "__main__", "np": np, "math": math, "functools": functools}
    exec(compile(source, file, "exec"), names)
    return names["f"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.fixed_dictionaries({1: inner})
    ),
    max_leaves=4,
)


@given(values, values)
def test_keys_are_equal_just_for_equal_captured_values(a, b):
    def capturing(value):
        return lambda: value

    assert (key(capturing(a)) == key(capturing(b))) == (repr(a) == repr(b))


SOURCES = [
    "def f(x): return x + N0",
    "G = N0\ndef f(x): return x + G",
    "def f(x, by=N0): return x + by",
    "def f(x, *, by=N0): return x + by",
    "def g(x): return x + N0\ndef f(x): return g(x)",
    "G = N0\ndef f(x): return [x + G for _ in 'a'][0]",
    "G = np.full(2000, 1)\nG[1000] = N0\ndef f(x): return x + G[1000]",
    "f = functools.partial(np.add, N0)",
    "class C:\n by = N0\n def __call__(self, x): return x + self.by\nf = C()",
    "class C:\n def add(self, x): return x + self.by\nc = C()\nc.by = N0\nf = c.add",
    "def f(x): return f(x - 1) + 1 if x else N0",
    "import torch\nG = torch.tensor([N0])\ndef f(x): return x + G.item()",
]


@pytest.mark.parametrize("source", SOURCES)
def test_an_edit_changes_the_key_and_a_move_does_not(source):
    one, two = (defined(source.replace("N0", text)) for text in "12")
    moved = defined("# A comment.\n\n" + source.replace("N0", "1"), "<another cell>")
    assert key(one) == key(moved) != key(two)
    assert pickle.loads(pickled(two, "it").payload)(3) == 5


def test_a_modules_weights_count():
    layer = torch.nn.Linear(2, 2)
    before = key(layer)
    assert key(layer) == before
    with torch.no_grad():
        layer.weight[1, 1] += 1
    assert key(layer) != before


def test_another_process_finds_the_same_keys():
    code = "import tests.util.test_callables as t; print(*map(t.key, t.all_kinds()))"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert said.split() == list(map(key, all_kinds()))


def all_kinds():
    return [defined(s.replace("N0", "1")) for s in (*SOURCES, "G = {*'abc'}\nf = lambda: G")]


@pytest.mark.parametrize("use", ["import own\nf = lambda: own.N", "def f():\n import own\n own.N"])
def test_a_module_of_the_users_counts(tmp_path, monkeypatch, use):
    monkeypatch.syspath_prepend(tmp_path)
    keys = set()
    for text in ("N = 1", "N = 22"):
        (tmp_path / "own.py").write_text(text)
        caches.forget()
        keys.add(key(defined(use)))
        sys.modules.pop("own", None)
    assert len(keys) == 2


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"backend=f cannot be sent to a worker.*lock"):
        pickled(lambda: lock, "backend=f")
