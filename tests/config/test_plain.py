from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator.config.plain import PlainConfig

KEYS = ["a", "b", "op", "op.m", "op.shape", "op.n"]
SCALARS = st.sampled_from([1, 2.5, True, None, "x", "1"])
SPECIAL = st.sampled_from(["???", "\\${a}", "x${a}", "${.m}", *(f"${{{key}}}" for key in KEYS)])
VALUES = st.one_of(
    SCALARS, SCALARS, st.just("${a}"), SPECIAL, st.lists(SCALARS | SPECIAL, max_size=2)
)
UPDATES = st.lists(st.tuples(st.sampled_from(KEYS), SCALARS | VALUES), max_size=3)


@given(SCALARS, VALUES, VALUES, UPDATES)
def test_it_gives_what_omegaconf_gives_or_declines(a, b, m, updates):
    config = OmegaConf.create({"a": a, "b": b, "op": {"m": m, "shape": ["${a}", 2]}})
    OmegaConf.set_struct(config, True)
    plain = PlainConfig(config)
    untouched = repr(plain.updated([]))
    if (found := plain.updated(updates)) is not None:
        for key, value in updates:
            OmegaConf.update(config, key, value, merge=True)
        assert repr(found) == repr(
            OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        )
    assert repr(plain.updated([])) == untouched


def test_it_takes_the_usual():
    plain = PlainConfig(OmegaConf.create({"n": 1, "op": {"m": "${n}", "path": "???"}, "k": {}}))
    assert plain.updated([("n", 4), ("op.path", "p")]) == {
        "n": 4,
        "op": {"m": 4, "path": "p"},
        "k": {},
    }
