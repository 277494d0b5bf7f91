"""Follows `#include` lines through a user's folders, without a compiler.

It takes every branch, so it may find more than a compiler would read. That suits the driver, which
need not have the compiler and must answer for all configurations at once.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

LITERAL = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])'""")
_COMMENT_OR_LITERAL = re.compile(rf"({LITERAL.pattern})|//[^\n]*|/\*.*?\*/", re.S)
# A name in a macro's definition may be included through that macro.
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:include|define|if|elif).*", re.M)
_NAME = re.compile(r'"([^"\n]+)"|<([^<>\n]+)>')
_TEST = re.compile(r'__has_include\w*\s*\(\s*["<]([^">\n]+)')
_SYSTEM = re.compile(r"/usr/(include|lib\w*|local/cuda[^/]*)/|/opt/rocm[^/]*/")


def is_system(path: str) -> bool:
    """Whether it belongs to the machine or to a toolkit, so that each node has its own."""
    homes = filter(None, (os.environ.get(name) for name in ("CUDA_HOME", "ROCM_PATH")))
    path = os.path.join(path, "")
    return bool(_SYSTEM.match(path)) or path.startswith(tuple(os.path.join(h, "") for h in homes))


def without_comments(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub(lambda found: found[1] or " ", text.replace("\\\n", ""))


def read(path: str) -> str:
    """Its code. Only names in ASCII are looked for in it, so any encoding will do."""
    try:
        return without_comments(Path(path).read_text(encoding="utf-8-sig", errors="replace"))
    except OSError:
        return ""


def quoted_names(text: str) -> list[str]:
    return [quoted or angled for quoted, angled in _NAME.findall(text)]


def included_names(code: str) -> list[str]:
    return quoted_names("\n".join(_DIRECTIVE.findall(code)))


def tested_names(code: str) -> list[str]:
    """Those of `__has_include`, which decide a build without being read."""
    return _TEST.findall(code)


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
        yield path, (code := read(path))
        for name in included_names(code):
            for folder in (os.path.dirname(path), *folders):
                if (other := _tidy(os.path.join(folder, name))) not in seen:
                    seen.add(other)
                    waiting.append(other)


def _tidy(path: str) -> str:
    """Without `..`, unless that leaves a linked folder."""
    plain = os.path.normpath(path)
    try:
        return plain if plain == path or os.path.samefile(plain, path) else path
    except (OSError, ValueError):
        return path
