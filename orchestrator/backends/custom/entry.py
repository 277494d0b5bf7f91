"""Finds a user's kernel in its sources, and how each parameter reaches it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from orchestrator.backends.custom.sources import (
    Function,
    Sources,
    declared_name,
    functions_in,
)
from orchestrator.backends.custom.space import require_used, space_of
from orchestrator.backends.template import arguments, flags
from orchestrator.ops.custom.given import Given, listed
from orchestrator.ops.custom.op import SOURCE_SUFFIXES
from orchestrator.ops.user import OwnKernel
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError

LAUNCH_FUNCTIONS = "grid", "block", "shared_memory"


class Entry(NamedTuple):
    """What the text of the sources says of the kernel."""

    name: str  # Parameters may stand among its template's arguments.
    parameters: tuple[str, ...]  # Their names, where they are known.
    macros: frozenset[str]


@per_sweep
def sources_of(op: OwnKernel) -> Sources:
    """A relative path counts from the folder of the file that names it."""
    given, file = os.fspath(op.file.get("kernel")), op.file
    if Path(given).suffix not in SOURCE_SUFFIXES:
        endings = ", ".join(SOURCE_SUFFIXES)
        raise file.error(f"kernel should be the path of a file that ends in {endings}")
    folder = Path(op.path).expanduser().parent
    path = os.path.abspath(folder / Path(given).expanduser())
    if re.search(r"[>\x00-\x1f]", os.path.basename(path)):
        raise file.error(f"an #include can't name {path!r}: rename it")
    space = file.get("SPACE") or {}
    axes = space.values() if isinstance(space, dict) else ()
    texts = [
        v for axis in axes if isinstance(axis, list | tuple) for v in axis if isinstance(v, str)
    ]

    def beside(kind: flags.Kind, place: str) -> str:
        return str(folder / place) if kind != "library" and (folder / place).exists() else place

    return Sources.read(path, flags.mapped(listed(file, "FLAGS"), beside), tuple(texts))


@per_sweep
def entry_of(op: Given) -> Entry:
    sources, file, axes = sources_of(op), op.file, space_of(op).axes
    try:
        arguments.require_definable(axes, "SPACE")
    except UsageError as error:
        raise file.error(str(error)) from None
    name = file.get("NAME") or _only_kernel(op, sources)
    if not isinstance(name, str) or not (
        bare := re.fullmatch(r"(?:\w+::)*(\w+)(<[^;{}\n]*>)?", name)
    ):
        raise file.error(f"NAME should be a function's name, and is {name!r}")
    if arguments.unused([bare[1]], sources.codes()):
        raise file.error(f"{Path(sources.main).name} has no {bare[1]}{_choices(sources)}")
    found = [one for code in sources.codes() for one in functions_in(code, bare[1])]
    template = found[0].template if found else []
    if template and not bare[2]:
        name += f"<{', '.join(_template_arguments(op, found[0]))}>"
    defines = (word.partition("=")[2] for word in sources.flags if word.startswith("-D"))
    texts = [*defines, *(v for values in axes.values() for v in values if isinstance(v, str))]
    unused = arguments.unused(axes, [*texts, *sources.codes()])
    functions, known = map(file.get, LAUNCH_FUNCTIONS), {*axes, *op.launch_values()}
    require_used(file, arguments.unused(unused, [name]), functions, known)
    # As a macro, it would break the template's declaration.
    macros = axes.keys() - unused - set(map(declared_name, template))
    names = tuple(map(declared_name, found[0].parameters)) if len(found) == 1 else ()
    return Entry(name, names, frozenset(macros))


def _template_arguments(op: Given, function: Function) -> list[str]:
    """The parameters of the same names. Those at the end may have defaults."""
    axes, declared = space_of(op).axes, list(function.template)
    while declared and "=" in declared[-1] and declared_name(declared[-1]) not in axes:
        declared.pop()
    names = list(map(declared_name, declared))
    for missing in (name for name in names if name not in axes):
        example = f"{function.name}<{', '.join(names)}>"
        raise op.file.error(
            f"the template of {function.name} takes {missing}, which is not in SPACE: "
            f"give NAME as {example}, with a value in its place"
        )
    return names


def _kernels_in(sources: Sources) -> list[str]:
    is_cuda = sources.main.endswith(".cu")
    found = functions_in(next(sources.codes()))
    return list(dict.fromkeys(f.name for f in found if f.is_global == is_cuda and f.name != "main"))


def _choices(sources: Sources) -> str:
    return f". It has {', '.join(_kernels_in(sources)) or 'none that its text shows'}"


def _only_kernel(op: Given, sources: Sources) -> str:
    """Or else the one that is named as its file is."""
    names, path = _kernels_in(sources), Path(sources.main)
    if len(names) != 1 and path.stem not in names:
        raise op.file.error(
            f"NAME should say which function of {path.name} to tune{_choices(sources)}"
        )
    return path.stem if path.stem in names else names[0]
