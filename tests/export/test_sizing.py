"""From a call's arrays to overrides, and through Hydra's parser back to an op."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator import child
from orchestrator.export.sizing import sizing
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
    parsed = PARSER.parse_override(child.override("key", value)).value()
    assert OmegaConf.to_container(OmegaConf.create({"key": parsed}), resolve=True) == {"key": value}
