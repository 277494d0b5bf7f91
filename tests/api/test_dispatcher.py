"""From a call's arrays to overrides, and through Hydra's parser back to an op."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import orchestrator
from orchestrator.api import call
from orchestrator.api.dispatcher import sizing
from orchestrator.masks.file import File
from tests import attentions, dense, products

PARSER = OverridesParser.create()
ops = st.one_of(
    dense.ops.filter(lambda op: getattr(op, "layout", "NN") == "NN"),
    products.cases.map(lambda case: case.op).filter(lambda op: not (op.shared_w and op.shared_i)),
    st.sampled_from(list(attentions.CASES.values())).map(lambda case: case.problem().op),
)


@given(ops)
def test_the_keys_give_an_op_that_takes_these_arrays(op):
    shapes = list(op.input_shapes().values())
    keys = sizing(op.name, shapes).keys
    keys = {key.removeprefix("op.").replace("seq_len", "q_len"): v for key, v in keys.items()}
    assert (
        list(
            type(op)(**keys | {"padding": 9} if op.name == "conv2d" else keys)
            .input_shapes()
            .values()
        )
        == shapes
    )


texts = st.text("a\\'\"${}[],=: ")


@given(st.recursive(texts | st.integers() | st.booleans() | st.none(), st.lists, max_leaves=4))
def test_any_value_reaches_the_config_as_it_is(value):
    parsed = PARSER.parse_override(call.overrides_of({"key": value})[0]).value()
    assert OmegaConf.to_container(OmegaConf.create({"key": parsed}), resolve=True) == {"key": value}


KEEP = np.tri(6, dtype=bool)
ADDED = np.where(KEEP, 0, -1e4)


@pytest.mark.parametrize(
    "mask",
    [
        KEEP.tolist(),
        ADDED,
        ADDED.astype(ml_dtypes.bfloat16),
        torch.tensor(ADDED).bfloat16(),
        torch.tensor(ADDED).to(torch.float8_e5m2),
        torch.tensor(ADDED, requires_grad=True)[None, None],
        torch.tensor(KEEP).to_sparse(),
    ],
)
def test_an_array_is_read_as_a_file_would_be(tmp_path, mask):
    orchestrator.tuned("attention", mask, workdir=tmp_path)
    (path,) = tmp_path.rglob("*.npz")
    assert (File(path=str(path)).mask(KEEP.shape, (4, 4)).dense() == KEEP).all()


def test_tuned_refuses_a_mask_without_its_offset_before_it_sweeps(tmp_path):
    q, k = np.zeros((1, 2, 1, 8), "float32"), np.zeros((1, 2, 6, 8), "float32")
    with pytest.raises(ValueError, match=r"fewer queries than keys.*op\.q_offset=end"):
        orchestrator.tuned("attention", "causal", workdir=tmp_path)(q, k, k)
    assert not (tmp_path / "mlflow.db").exists()
