"""The headers that a template reads: by following its `#include` lines, and by a compiler's list.

The first way takes every branch, so it may find more than a compiler would read. That suits the
driver, which need not have the compiler and must answer for all configurations at once.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.backends.dependencies import ABSENT, Dependencies, file_digest
from orchestrator.backends.template import flags
from orchestrator.backends.template.compilers import Command
from orchestrator.util import working_dir
from orchestrator.util.errors import StageError, Status

LITERAL = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])'""")
_COMMENT_OR_LITERAL = re.compile(rf"({LITERAL.pattern})|//[^\n]*|/\*.*?\*/", re.S)
# A name in a macro's definition may be included through that macro.
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:include|define|if|elif).*", re.M)
_NAME = re.compile(r'"([^"\n]+)"|<([^<>\n]+)>')
# What `__has_include` names decides a build without being read.
_TEST = re.compile(r'__has_include\w*\s*\(\s*["<]([^">\n]+)')
_SYSTEM = re.compile(r"/usr/(include|lib\w*|local/cuda[^/]*)/|/opt/rocm[^/]*/")


def is_system(path: str) -> bool:
    """Whether it belongs to the machine or to a toolkit, so that each node has its own."""
    homes = filter(None, (os.environ.get(name) for name in ("CUDA_HOME", "ROCM_PATH")))
    path = os.path.join(path, "")
    return bool(_SYSTEM.match(path)) or path.startswith(tuple(os.path.join(h, "") for h in homes))


def without_comments(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub(lambda found: found[1] or " ", text.replace("\\\n", ""))


def code_in(path: str) -> str:
    """Its code. Only names in ASCII are looked for in it, so any encoding will do."""
    try:
        return without_comments(Path(path).read_text(encoding="utf-8-sig", errors="replace"))
    except OSError:
        return ""


def quoted_names(text: str) -> list[str]:
    return [quoted or angled for quoted, angled in _NAME.findall(text)]


def included_names(code: str) -> list[str]:
    return quoted_names("\n".join(_DIRECTIVE.findall(code)))


def reached(patterns: Iterable[str], folders: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The path and code of the headers that match, and of all that they include in turn."""
    waiting = [
        path
        for pattern in patterns
        for folder in folders or ["/"] * os.path.isabs(pattern)
        for path in glob.glob(os.path.join(glob.escape(folder), pattern), include_hidden=True)
    ]
    seen, real = set(waiting), dict[str, int]()
    for path in waiting:  # It grows meanwhile.
        if not os.path.isfile(path) or is_system(path):
            continue
        # Links can give one file several names, and a loop of links ever more.
        file = os.path.realpath(path)
        real[file] = real.get(file, 0) + 1
        if real[file] > len(folders) + 2:
            continue
        yield path, (code := code_in(path))
        for name in included_names(code):
            for folder in (os.path.dirname(path), *folders):
                if (other := _normalised(os.path.join(folder, name))) not in seen:
                    seen.add(other)
                    waiting.append(other)


def _normalised(path: str) -> str:
    """Without `..`, unless that leaves a linked folder."""
    plain = os.path.normpath(path)
    try:
        return plain if plain == path or os.path.samefile(plain, path) else path
    except (OSError, ValueError):
        return path


def scan(command: Command, source: str) -> Dependencies:
    """`command` has this node's paths."""
    read = command.files_read(source)
    linked = [*flags.named(command.flags, "file"), *flags.libraries(command.flags)]
    own = [path for path in linked if os.path.isabs(path) and not is_system(path)]
    here = {path: file_digest(path) for path in (*read, *own)}
    here |= _other_places(source, read, command.folders)
    on_node = {path: here[path] for path in here if working_dir.is_nodes_own(path)}
    copies = {working_dir.original(path): here[path] for path in here if path not in on_node}
    return Dependencies(on_node | copies, frozenset(on_node.keys() - copies.keys()))


def require_unchanged(dependencies: Dependencies) -> None:
    """Else the build would be stored under the key of other headers."""
    for path, content in dependencies.files.items():
        is_users = content != ABSENT and not is_system(path)
        here = path if path in dependencies.on_node else working_dir.copy_of(path)
        if is_users and file_digest(here) != content:
            message = f"{path} was edited during the build, or differs between the nodes"
            raise StageError(Status.COMPILE_ERROR, message, transient=True)


def _other_places(source: str, read: list[str], folders: list[str]) -> dict[str, str]:
    """Where a new file, or a link that is pointed elsewhere, would change what is read."""
    codes = {path: code_in(path) for path in read if not is_system(path)}
    names = {os.path.basename(path) for path in read}
    names |= {p.removeprefix(f"{f}/") for p in read for f in folders if p.startswith(f"{f}/")}
    places = {os.path.join(folder, name) for folder in folders for name in names}
    tested = set()
    for path, code in (codes | {"": without_comments(source)}).items():
        searched = [os.path.dirname(path), *folders] if path else folders
        places |= {os.path.join(f, n) for f in searched for n in included_names(code)}
        tested |= {os.path.join(f, n) for f in searched for n in _TEST.findall(code)}
    real = set(map(os.path.realpath, codes))
    return {
        place: file_digest(place)
        for place in (places | tested).difference(read)
        if place in tested or not os.path.isfile(place) or os.path.realpath(place) in real
    }
