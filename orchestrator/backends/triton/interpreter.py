"""Runs a Triton kernel on a CPU, in Triton's interpreter. It shows values, and not speed."""

import dataclasses
import functools
import importlib
import inspect
import json

import numpy as np

from orchestrator.backends import scalars
from orchestrator.backends.base import Build, Call, Launch, Manifest
from orchestrator.backends.triton.recipe import RECIPE_FILE, SOURCE_FILE, Recipe
from orchestrator.ops.base import Array
from orchestrator.sources import module_of


def build(source: str, recipe: Recipe, arch: str) -> Build:
    """Nothing is compiled, and the recipe with its source stands for a binary."""
    whole = json.dumps({"recipe": dataclasses.asdict(recipe), "source": source}, indent=1)
    launch = Launch(recipe.kernel, recipe.buffers(recipe.tensors), recipe.grid)
    manifest = Manifest(RECIPE_FILE, (launch,))
    return Build(manifest, {SOURCE_FILE: source.encode(), RECIPE_FILE: whole.encode()})


class Binary:
    """The process must have had TRITON_INTERPRET=1 when it imported Triton."""

    def __init__(self, name: str, content: bytes) -> None:
        whole = json.loads(content)
        self._recipe = Recipe(**whole["recipe"])
        self._kernel = getattr(module_of(whole["source"]), self._recipe.kernel)

    def bind(self, launch: Launch, buffers: dict[str, Array]) -> Call:
        torch, recipe = importlib.import_module("torch"), self._recipe
        arguments: dict[str, object] = {
            name: torch.from_numpy(buffers[buffer]).view(getattr(torch, dtype))
            for (name, dtype), buffer in zip(recipe.tensors.items(), launch.args, strict=True)
        }
        parameters = inspect.signature(self._kernel.fn).parameters.values()
        absent = {p.name: None for p in parameters if p.default is p.empty}
        typed = {name: _typed(kind, recipe.scalars[name]) for name, kind in recipe.types.items()}
        arguments = {**absent, **arguments, **recipe.scalars, **typed, **recipe.constants}
        return functools.partial(self._kernel[launch.grid], **arguments)


def _typed(kind: str, value: object) -> object:
    """The interpreter ignores annotations, and takes a tensor of its own as it is."""
    language = importlib.import_module("triton.language")
    interpreter = importlib.import_module("triton.runtime.interpreter")
    dtype = language.str_to_ty(kind, None)
    word = np.array([scalars.bits(kind, scalars.converted(kind, value))], "<u8")
    data = word.view(interpreter._get_np_dtype(dtype))[:1]
    return language.tensor(interpreter.TensorHandle(data, dtype), dtype)


def wait() -> None:
    """A call on a CPU has ended when it returns."""
