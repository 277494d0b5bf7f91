import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.kernels.attention import triton
from orchestrator.kernels.attention.arguments import ScoreOptions
from orchestrator.kernels.attention.call import KernelType
from orchestrator.masks.compound import Union
from orchestrator.masks.token_patterns import Causal, Dilated, Document, Prefix, Sliding
from orchestrator.planning import forms
from orchestrator.planning.attention import (
    LOOK_AHEAD,
    STEPS,
    WHOLE_STEPS,
    JobShape,
    plan_attention,
    run_for,
)
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.errors import StageError
from tests import attentions, support

SIDES = st.sampled_from([16, 32, 64, 128])


def planned(case, rows=64, step=64, planner=Tiles(), by_query=False):  # noqa: B008
    problem, shape = case.problem(), JobShape(rows, step, run_for(case.block[1]))
    tiler, mask = Tiler(planner.work(problem)), problem.masks["output"]
    return plan_attention(mask, planner, tiler, shape, problem.op.group, by_query), mask


@given(
    attentions.cases,
    SIDES | st.just(8),
    SIDES,
    st.sampled_from([Tiles(), Dense(), Tiles(rows=48)]),
    st.booleans(),
)
def test_each_query_is_in_one_job_which_meets_each_of_its_keys_once(
    case, rows, step, planner, by_query
):
    (plan, mask), run = planned(case, rows, step, planner, by_query), run_for(case.block[1])
    met = np.zeros((mask.batch, mask.heads * plan.pack, case.q_len, case.kv_len + 128), dtype=int)
    written, pack_bits = np.zeros(met.shape[:3], dtype=int), (plan.pack - 1).bit_length()
    for (b, h, start, whole, steps, first), entries in zip(plan.jobs, plan.queries, strict=True):
        assert start + (steps + LOOK_AHEAD) * step // run <= len(plan.keys)
        places = np.arange(steps * step)
        keys, late = plan.keys[start + places // run] + places % run, places[whole * step :]
        for y in np.flatnonzero(entries >= 0):
            words = plan.bits[first + late // step - whole, late % step // 32, y // plan.grain]
            kept = np.r_[np.ones(whole * step, dtype=bool), words >> late % step % 32 & 1 == 1]
            query, head = divmod(entries[y], 2**pack_bits)
            np.add.at(met[b, h + head, query], keys[kept], 1)
            written[b, h + head, query] += 1
    assert (written == 1).all()
    assert plan.keys.max() < case.kv_len
    assert (met[..., : case.kv_len] == case.kept()[: len(met), : met.shape[1]]).all()
    assert not met[..., case.kv_len :].any()


@given(attentions.cases, st.sampled_from([16, 64]))
def test_by_key_the_heads_of_a_group_have_the_same_rows_and_meet_each_query_once(case, rows):
    problem, run = case.problem("float16"), run_for(case.block[0])
    kind, params = KernelType("float16", 32, ScoreOptions()), {"dkv_tile_rows": rows}
    how = problem, support.gpu_model("sm_80"), Tiles(), params
    ((variant, plan, jobs, tables),) = triton.KERNELS.planned(("dkv",), kind, *how).values()
    step, met = variant.shape.step, np.zeros((jobs.heads, case.kv_len, case.q_len + 128), dtype=int)
    keys = tables["dkv.queries"].reshape(jobs.total, jobs.members, -1)
    assert (keys == keys[:, :1]).all()
    assert (np.diff(tables["dkv.jobs"][:, 1].reshape(-1, jobs.members)) == 1).all()
    for (_, head, start, whole, steps, first), own in zip(plan.jobs, plan.queries, strict=True):
        x = np.arange(steps * step)
        for y in np.flatnonzero(own >= 0):
            words = plan.bits[
                np.where(x < whole * step, 0, first + x // step - whole),
                x % step // 32,
                y // plan.grain,
            ]
            kept = (x < whole * step) | (words >> x % step % 32 & 1 == 1)
            np.add.at(met[head, own[y]], (plan.keys[start + x // run] + x % run)[kept], 1)
    assert (met[..., : case.q_len] == case.kept()[0, : jobs.heads].mT).all()
    assert not met[..., case.q_len :].any()


def test_only_the_diagonal_of_a_causal_mask_needs_bits_and_its_jobs_share_them():
    plan, _ = planned(attentions.CASES["causal, 1025"])
    assert (plan.jobs[:, STEPS] - plan.jobs[:, WHOLE_STEPS]).max() <= 2
    assert len(plan.bits) <= 6


@pytest.mark.parametrize(("q_len", "pack"), [(1, 6), (11, 3), (32, 2), (33, 1)])
def test_heads_that_share_their_keys_share_a_job_if_they_fit(q_len, pack):
    plan, _ = planned(attentions.Case(q_len, 99, 32, (16, 16), Causal(offset=70), 12, 2))
    assert (plan.pack, len(plan.jobs)) == (pack, 1)


def documents(causal):
    return Document(lengths=None, count=4, seed=1, causal=causal)


@pytest.mark.parametrize("queries", [300, 70])
@pytest.mark.parametrize(
    ("source", "name"),
    [
        (support.STRIDE, "blocks"),
        (documents(True), "documents"),
        (documents(False), "documents"),
        (Causal(offset=0), "documents"),
        (Causal(offset=-250), "ranges"),
        (Sliding(window=20, sinks=3, causal=True), "ranges"),
        (Prefix(length=[3, 280]), "ranges"),
        (Union(a=documents(True), b=Dilated(window=40, dilation=9, causal=False)), "ranges"),
    ],
)
def test_a_mask_in_a_form_for_the_device_keeps_the_same(source, name, queries):
    mask = source.from_row(300 - queries, (queries, 300), (10, 10))
    i, j = np.arange(queries)[:, None], np.arange(300)
    form, arrays = forms.of_mask(mask, "auto")
    given = arrays["source"]
    if form.name == "blocks":
        kept = (given[:, i // 10] == (j // 10)[:, None]).any(3)
    elif form.name == "documents":
        kept = (given.mT[:, -queries:] == given) & ((j <= i + 300 - queries) | (not form.causal))
    else:
        kept = ((given[..., None] <= j) & (j < arrays["ends"][..., None])).any(2)
    assert form.name == name
    assert (kept == mask.dense()).all()


@pytest.mark.parametrize(
    ("name", "window", "cause"),
    [
        ("auto", 99, "more than 16 ranges"),
        ("blocks", 9, "partly filled"),
        ("documents", 9, "not one"),
    ],
)
def test_a_mask_that_has_no_such_form_is_refused(name, window, cause):
    with pytest.raises(StageError, match=cause):
        forms.of_mask(Dilated(window=window, dilation=2, causal=True).mask((99, 99), (8, 8)), name)
