import dataclasses
import io
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.attention import triton
from orchestrator.kernels.attention.arguments import ScoreOptions
from orchestrator.kernels.attention.call import KernelType
from orchestrator.masks.compound import Union
from orchestrator.masks.token_patterns import (
    Causal,
    Dilated,
    Document,
    Neighbourhood,
    Prefix,
    Sliding,
)
from orchestrator.planning import forms
from orchestrator.planning.attention.by_blocks import ByBlocks
from orchestrator.planning.attention.by_tokens import ByTokens
from orchestrator.planning.attention.choice import Chooser
from orchestrator.planning.attention.costs import Costs
from orchestrator.planning.attention.tables import LOOK_AHEAD, STEPS, WHOLE_STEPS, JobShape, run_for
from orchestrator.planning.picture import plan_png
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.errors import StageError
from tests import attentions, support
from tests.attentions import Rule
from tests.products import Drawn

SIDES = st.sampled_from([16, 32, 64, 128])
PLANNERS = st.sampled_from([Tiles(), Dense(), Tiles(rows=48), *attentions.FORCED])


def planned(case, rows=64, step=64, planner=Tiles(), by_query=False, run=None):  # noqa: B008
    """With a `run`, that is the one of jobs by tokens."""
    problem, own = case.problem(), run_for(case.block[1])
    mask, costs = problem.masks["output"], Costs(8, 100, 100, 1, 10, 0.1)
    kernels = [
        SimpleNamespace(
            shape=JobShape(rows, step, one), costs=costs._replace(step=time), by_query=by_query
        )
        for one, time in {own: 100, run or own: 0.1}.items()
    ]
    blocks = ByBlocks(mask, planner, Tiler(planner.work(problem)), problem.op.group)
    tokens = ByTokens(mask, planner) if ByTokens.suits(mask, planner) else None
    return Chooser(kernels, blocks, tokens, case.batch * case.heads, 1, False).choose()[
        1
    ].jobs, mask


def met_by(tables, plan, shape):
    """How often each sequence, head and row meets each column, and in how many jobs it is."""
    step, run, pack_bits = plan.shape.step, plan.shape.run, (plan.pack - 1).bit_length()
    met, written = np.zeros((*shape[:3], shape[3] + 128), dtype=int), np.zeros(shape[:3], dtype=int)
    for (b, h, start, whole, steps, first), entries in zip(
        tables["jobs"], tables["queries"], strict=True
    ):
        assert start + (steps + LOOK_AHEAD) * step // run <= len(plan.keys)
        places = np.arange(steps * step)
        keys, late = plan.keys[start + places // run] + places % run, places[whole * step :]
        for y in np.flatnonzero(entries >= 0):
            words = plan.bits[first + late // step - whole, late % step // 32, y // plan.grain]
            kept = np.r_[np.ones(whole * step, dtype=bool), words >> late % step % 32 & 1 == 1]
            query, head = divmod(entries[y], 2**pack_bits)
            np.add.at(met[b, h + head, query], keys[kept], 1)
            written[b, h + head, query] += 1
    assert plan.keys.max() < shape[3]
    assert not met[..., shape[3] :].any()
    return met[..., : shape[3]], written


def assert_slots_are_merged(tables, plan, written):
    """Each row that is in several jobs has a slot in each, and one merge has just those."""
    assert written.min() >= 1
    assert ("merges" in tables) == (written.max() > 1)
    owners = {}
    for number in range(0, len(tables["jobs"]) * ("merges" in tables), plan.members):
        for entry, slot in zip(tables["queries"][number], tables["slots"][number], strict=True):
            if slot >= 0:
                owners.setdefault((*tables["jobs"][number, :2], entry), []).append(slot)
    merges = {(b, h, e): list(range(at, at + n)) for b, h, e, at, n, _ in tables.get("merges", ())}
    assert {owner: sorted(slots) for owner, slots in owners.items()} == merges
    slots = [slot for own in merges.values() for slot in own]
    assert sorted(slots) == list(range(written[written > 1].sum() // plan.members))


@given(
    attentions.cases, SIDES | st.just(8), SIDES, PLANNERS, st.booleans(), st.sampled_from([1, 16])
)
def test_each_query_meets_each_of_its_keys_once(case, rows, step, planner, by_query, run):
    plan, mask = planned(case, rows, step, planner, by_query, run)
    tables = plan.tables(np.arange(len(plan.steps))[::-1])
    met, written = met_by(tables, plan, (mask.batch, mask.heads * plan.pack, *mask.shape))
    assert (met == case.kept()[: len(met), : met.shape[1]]).all()
    assert_slots_are_merged(tables, plan, written)


@given(attentions.cases, st.sampled_from([16, 64]), PLANNERS)
def test_by_key_the_heads_of_a_group_have_the_same_rows_and_meet_each_query_once(
    case, rows, planner
):
    kind, params = KernelType("float16", 32, ScoreOptions()), {"dkv_tile_rows": rows}
    how = case.problem("float16"), support.gpu_model("sm_80"), planner, params
    ((_, plan, jobs, named),) = triton.KERNELS.planned(("dkv",), kind, *how).values()
    tables = {name.removeprefix("dkv."): table for name, table in named.items()}
    keys = tables["queries"].reshape(jobs.total, jobs.members, -1)
    assert (keys == keys[:, :1]).all()
    assert (np.diff(tables["jobs"][:, 1].reshape(-1, jobs.members)) == 1).all()
    met, written = met_by(tables, plan.jobs, (1, jobs.heads, case.kv_len, case.q_len))
    assert (met[0] == case.kept()[0, : jobs.heads].mT).all()
    assert_slots_are_merged(tables, plan.jobs, written)


def on_an_h100(source, tokens, planner=Tiles(), head_dim=128, heads=16):  # noqa: B008
    problem = attentions.Case(tokens, tokens, head_dim, (16, 16), source, heads).problem("bfloat16")
    device = dataclasses.replace(support.gpu_model("sm_90"), units=132)
    return problem, Tvm().generate(
        problem, device, planner, {"tile_rows": 64, "tile_cols": 64}
    ).plan


DILATED = Dilated(window=257, dilation=4, causal=False)
IMAGE = Neighbourhood(grid=[48, 48], window=[9, 9])


@pytest.mark.parametrize(
    ("source", "fill"),
    [(DILATED, 0.55), (Rule(DILATED, seed=1), 0.5), (IMAGE, 0.25), (Rule(IMAGE, seed=2), 0.2)],
)
def test_an_order_is_found_from_the_mask_alone(source, fill):
    problem, plan = on_an_h100(source, 2304, heads=64)
    assert plan.stats["reordered_parts"] == 1
    assert plan.stats["tile_fill"] > fill
    assert plan.key == on_an_h100(source, 2304, heads=64)[1].key
    kept, labels = plan.parts["reordered"].kept, plan.parts["reordered"].labels
    assert (labels[kept] >= 0).all()
    assert (labels >= 0).mean() < 1.2 * problem.masks["output"].density / fill
    assert on_an_h100(source, 2304, Tiles(reorder="never"))[1].stats["reordered_parts"] == 0


def test_a_band_and_a_stride_become_two_parts_which_the_picture_shows():
    source = Rule(lambda i, j: (abs(i - j) < 32) | ((i - j) % 64 == 0))
    problem, plan = on_an_h100(source, 4096)
    assert (plan.stats["reordered_parts"], plan.stats["merged_rows"]) == (2, 4096)
    assert plan.stats["tiles"] <= 4 * 64
    assert list(plan.parts) == ["part 1 of 2, reordered", "part 2 of 2, reordered"]
    assert Image.open(io.BytesIO(plan_png(problem, plan))).width > 3 * 512
    assert on_an_h100(source, 4096, Tiles(split="never"))[1].stats["merged_rows"] == 0


@pytest.mark.parametrize(("heads", "is_cut"), [(4, True), (512, False)])
def test_long_rows_are_cut_only_where_they_would_end_late(heads, is_cut):
    source = Rule(lambda i, j: (abs(i - j) < 128) | (i < 2) | (j < 2))
    _, plan = on_an_h100(source, 4096, head_dim=64, heads=heads)
    assert plan.stats["merged_rows"] == 64 * is_cut


@pytest.mark.parametrize(
    "source", [Causal(offset=0), support.STRIDE, Drawn(blocks=1, elements=0.3)]
)
def test_a_mask_that_no_order_helps_keeps_its_blocks(source):
    stats = on_an_h100(source, 2048, heads=64)[1].stats
    assert (stats["reordered_parts"], stats["merged_rows"]) == (0, 0)


@pytest.mark.parametrize(
    "source",
    [
        Sliding(window=40, sinks=3, causal=True),
        Document(lengths=None, count=100, seed=0, causal=True),
    ],
)
def test_a_mask_that_is_in_order_is_not_searched(source, monkeypatch):
    monkeypatch.setattr("orchestrator.planning.attention.by_tokens.reordered", None)
    assert on_an_h100(source, 4096)[1].stats["reordered_parts"] == 0


def test_only_the_diagonal_of_a_causal_mask_needs_bits_and_its_jobs_share_them():
    plan, _ = planned(attentions.CASES["causal, 1025"], planner=Tiles(reorder="never"))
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
