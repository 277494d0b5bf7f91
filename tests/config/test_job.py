"""Hydra's variables and time, under -m."""

import os
from contextlib import contextmanager

import pytest
from hydra.types import RunMode

from orchestrator.config.compose import Composer
from orchestrator.config.job import whole_sweep
from orchestrator.config.launch import space_of
from orchestrator.config.loader import config_loader
from orchestrator.util.errors import UsageError


@contextmanager
def sweep(*arguments):
    """Its master config, and each point's."""
    loader = config_loader([])
    master = loader.load_configuration("config", list(arguments), RunMode.MULTIRUN)
    own = [text for text in arguments if not text.lstrip("+").startswith("hydra.")]
    space = space_of(loader, master, own)
    with whole_sweep(master):
        composer = Composer(loader, master, space, {})
        yield master, [composer.compose(job).config for job in space]


def test_now_is_one_moment_in_every_point_and_pattern():
    times = "+a=${now:%f}", "+b=x${now:%S.%f}", "hydra.sweep.dir=${now:%f}-out"
    with sweep("mask=fixed,causal", "seq_len=32,64", *times) as (master, configs):
        moments = {text[-6:] for config in configs for text in (config["a"], config["b"])}
        assert moments == {master.hydra.sweep.dir[:6]}


def test_variables_hold_while_the_sweep_runs(monkeypatch):
    monkeypatch.setenv("GROWN", "a")
    monkeypatch.setenv("COPIED", "c")
    variables = "GROWN:'${oc.env:GROWN}:b',HEADS:'${heads}',JOB:'${hydra.job.name}',ONE:1"
    keys = f"+hydra.job.env_set={{{variables}}}", "hydra.job.env_copy=[COPIED]"
    with sweep("mask=fixed,causal", "heads=5", "+seen=${oc.env:ONE}", *keys) as (_, configs):
        found = [os.environ[name] for name in ("GROWN", "HEADS", "JOB", "COPIED")]
        assert found == ["a:b", "5", "kernelsweep", "c"]
        assert [config["seen"] for config in configs] == ["1", "1"]
        assert not any("env" in key for key in configs[0])
    assert (os.environ["GROWN"], "ONE" in os.environ) == ("a", False)


@pytest.mark.parametrize(
    "keys",
    [
        ("seq_len=32,64", "+hydra.job.env_set.X=${op.m}"),
        ("+hydra.job.env_set.X=${hydra:job.num}",),
        ("+hydra.job.env_set.X=${hydra.job.num}",),
        ("sweep.named={case:{a:{hydra:{job:{env_set:{X:2}}}}}}", "+hydra.job.env_set.X=1"),
    ],
)
def test_a_variable_cannot_differ_by_point(keys):
    with pytest.raises(UsageError, match=r"env_set.X .* the whole sweep"), sweep(*keys):
        pass
