import dataclasses
import importlib.util
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Dense, Window
from orchestrator.measure.harness import measurement_key
from orchestrator.planning.planners import Tiles
from orchestrator.util import caches
from orchestrator.util.keys import PACKAGE, code_digest, digest
from tests import support

values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(values, values)
def test_digests_are_equal_just_for_equal_values(a, b):
    assert (digest(a) == digest(b)) == (a == b)


@given(st.dictionaries(st.text(max_size=3), st.integers()))
def test_the_order_of_a_dict_does_not_count(items):
    assert digest(items) == digest(dict(reversed(items.items())))


def test_an_array_counts_by_content_shape_and_type():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert digest(array) == digest(np.asfortranarray(array))
    others = array, array.reshape(3, 2), array.view(np.float32), array + 1
    assert len(set(map(digest, others))) == 4


def test_what_has_no_stable_form_is_refused():
    with pytest.raises(TypeError, match="object"):
        digest(object())


def test_code_counts_by_content_and_not_by_place(tmp_path):
    folder = PACKAGE / "kernels"
    for name in ("copy", "edited"):
        shutil.copytree(folder, tmp_path / name)
    with next(tmp_path.glob("edited/masked_matmul/**/*.j2")).open("a") as template:
        template.write("# edited\n")
    assert folder in Tvm().files()
    assert code_digest([tmp_path / "copy"]) == code_digest([folder])
    assert code_digest([tmp_path / "edited"]) != code_digest([folder])


def test_editing_a_users_component_changes_its_key(tmp_path, monkeypatch):
    keys = set()
    for number in (1, 2):
        path = tmp_path / f"{number}.py"
        path.write_text(f"from {Tvm.__module__} import Tvm\nclass Mine(Tvm): ...  # {number}\n")
        spec = importlib.util.spec_from_file_location("mine", path)
        monkeypatch.setitem(sys.modules, "mine", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["mine"])
        caches.forget()  # As each sweep does.
        keys.add(sys.modules["mine"].Mine().key)
    assert len(keys) == 2


def test_everything_that_changes_a_time_changes_its_key():
    problem, device, settings = support.problem(), support.cpu(), support.QUICK
    candidate = Tvm().generate(problem, device, Tiles(), {})
    tables = candidate.plan.tables | {"cols": candidate.plan.tables["cols"][::-1]}
    replace = dataclasses.replace
    problems = [
        support.problem(**change)
        for change in (
            {"m": 127},
            {"k": 32},
            {"heads": 2},
            {"block": 8},
            {"dtype": "float16"},
            {"pattern": Dense()},
        )
    ]
    devices = [
        replace(device, **change)
        for change in ({"model": "other"}, {"units": 999}, {"arch": "other"}, {"versions": {}})
    ]
    changes = {"precision": 0.1, "min_samples": 9, "min_time": 1, "max_time": 9, "l2": "warm"}
    changes |= {"timer": "events", "seed": 1}
    assert changes.keys() | {"threads"} == type(settings).model_fields.keys()
    candidates = [
        replace(candidate, **change)
        for change in (
            {"source": candidate.source + " "},
            {"params": {}},
            {"arch": "other"},
            {"toolchain": {"apache-tvm": "0"}},
            {"plan": replace(candidate.plan, tables=tables)},
        )
    ]
    keys = [
        measurement_key(problem, device, settings, [candidate]),
        measurement_key(problem, device, settings, [candidate, candidate]),
        *(measurement_key(other, device, settings, [candidate]) for other in problems),
        *(measurement_key(problem, other, settings, [candidate]) for other in devices),
        *(measurement_key(problem, device, settings, [other]) for other in candidates),
        *(
            measurement_key(problem, device, settings.model_copy(update={k: v}), [candidate])
            for k, v in changes.items()
        ),
    ]
    assert len(set(keys)) == len(keys)


def test_a_mask_counts_by_content_and_not_by_name():
    assert support.problem(pattern=Dense()).key == support.problem(pattern=Window(local=99)).key
