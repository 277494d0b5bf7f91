"""A job's config is what Hydra would have composed for it, though few jobs are composed."""

from hydra.types import RunMode
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator.config.compose import Composer
from orchestrator.config.job import whole_sweep
from orchestrator.config.launch import space_of
from orchestrator.config.loader import config_loader
from orchestrator.config.resolve import Resolver, resolved

ARGUMENTS = st.tuples(
    st.sampled_from(["op=sddmm", "op=spmm", "op=attention,sddmm"]),
    st.sampled_from(["mask=fixed", "mask=fixed,window", "mask.local=1,2", "mask.local=7"]),
    st.sampled_from(["seq_len=32,48", "+k=0,0.25", "heads=${batch}", "measure={seed:1},{l2:warm}"]),
    st.sampled_from(["tuning=full", "cluster=none", "~roofline", "++block=4"]),
)


@settings(max_examples=6)
@given(ARGUMENTS)
def test_each_job_gets_hydras_config(arguments):
    loader = config_loader([])
    master = loader.load_configuration("config", list(arguments), RunMode.MULTIRUN)
    space = space_of(loader, master, arguments)
    with whole_sweep(master):
        composer = Composer(loader, master, space, {})
        for job in space:
            expected = loader.load_sweep_config(master, list(job))
            keys = [key for key in expected if key not in ("hydra", "sweep")]
            assert composer.compose(job).config == resolved(OmegaConf.masked_copy(expected, keys))


NAMES = ["a", "b", "c.x", "c.y", "d.x"]
FORMS = ["${%s}", "x${%s}y", "${oc.select:%s}"]


@given(st.data())
def test_shared_sections_follow_every_value_that_they_read(data):
    config = OmegaConf.create({"e": ""})
    for at, name in enumerate(order := data.draw(st.permutations(NAMES))):
        references = [form % other for form in FORMS for other in order[:at]]
        OmegaConf.update(config, name, data.draw(st.sampled_from([0, *references])))
    keys = data.draw(st.lists(st.sampled_from(NAMES), unique=True))
    resolver = Resolver(config, keys, str)
    for _ in range(6):
        values = [(key, data.draw(st.sampled_from([1, True, 1.0, "1", "${e}"]))) for key in keys]
        expected = config.copy()
        for key, value in values:
            OmegaConf.update(expected, key, value)
        assert repr(resolver.resolve(values)) == repr(resolved(expected))
