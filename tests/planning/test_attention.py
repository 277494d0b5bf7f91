import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.planning.attention import plan_attention
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.planning.tiles import Tiler
from tests import attentions

SIDES = st.sampled_from([8, 16, 32, 64, 128])


@given(
    attentions.cases,
    SIDES,
    SIDES,
    st.booleans(),
    st.sampled_from([Tiles(), Dense(), Tiles(rows=48)]),
)
def test_each_query_is_in_one_job_which_meets_each_of_its_keys_once(
    case, rows, step, by_query, planner
):
    problem, bn = case.problem(), case.block[1]
    attention = plan_attention(problem, planner, Tiler(planner.work(problem)), rows, step, by_query)
    met = np.zeros((problem.layouts, case.q_len, case.kv_len + bn), dtype=int)
    written = np.zeros(met.shape[:2], dtype=int)
    for (layout, start, whole, steps, first), queries in zip(
        attention.jobs, attention.queries, strict=True
    ):
        assert start + (step - 1) // bn < len(
            attention.keys
        )  # Kernels read these, even for no step.
        places = np.arange(steps * step)
        keys = attention.keys[start + places // bn] * bn + places % bn
        for y in np.flatnonzero(queries >= 0):
            late = places[whole * step :]
            words = attention.bits[
                first + late // step - whole, late % step // 32, y // attention.grain
            ]
            kept = np.r_[np.ones(whole * step, dtype=bool), words >> late % step % 32 & 1 == 1]
            np.add.at(met[layout, queries[y]], keys[kept], 1)
            written[layout, queries[y]] += 1
    assert (written == 1).all()
    assert (met[:, :, : case.kv_len] == case.kept()[: problem.layouts]).all()
    assert not met[:, :, case.kv_len :].any()


def test_only_the_diagonal_of_a_causal_mask_needs_bits():
    problem = attentions.CASES["causal, 1025"].problem()
    attention = plan_attention(problem, Tiles(), Tiler(Tiles().work(problem)), 64, 64)
    assert (attention.jobs[:, 3] - attention.jobs[:, 2]).max() <= 2
