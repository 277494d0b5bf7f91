"""A user's C, C++ or CUDA file with its headers. They travel as bytes, and a build gets copies."""

import codecs
import functools
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.backends.template import compilers, flags, headers
from orchestrator.kernels.common.space import Params
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.files import write_files
from orchestrator.util.keys import digest

FOLDER = "source"  # Of the copies, in a build's folder.
_MOST_KEPT_BYTES = 2**20
_STATEMENTS = {"if", "for", "while", "switch", "catch", "constexpr", "__attribute__"}


class Function(NamedTuple):
    """A function's definition, as far as its text shows."""

    name: str
    parameters: list[str]  # Their declarations.
    is_global: bool
    template: list[str]  # The declarations of its template's parameters.


@dataclass(frozen=True, eq=False)
class Sources:
    """The files are by their paths in a build's folder, and the first is the kernel's."""

    files: dict[str, bytes]
    flags: tuple[str, ...]  # The user's, with the folders of headers as they are there.

    @staticmethod
    @per_sweep
    def read(path: str, given: tuple[str, ...], texts: tuple[str, ...]) -> "Sources":
        """`texts` are the parameters' values, which may name headers."""
        _content(path)
        words = flags.absolute(given, [])
        folders = [*compilers.header_folders(words), os.path.dirname(path)]
        defined = (word.partition("=")[2] for word in words if word.startswith("-D"))
        names = [*headers.included_names(headers.code_in(path)), *flags.named(words, "header")]
        names += headers.quoted_names("\n".join([*texts, *defined]))
        reached = headers.reached(map(glob.escape, names), folders)
        paths = list(dict.fromkeys([path, *(os.path.normpath(found) for found, _ in reached)]))
        used = [f for f in folders if any(Path(p).is_relative_to(f) for p in paths)]
        root = os.path.commonpath([*map(os.path.dirname, paths), *used])

        def moved(place: str) -> str:
            return os.path.normpath(os.path.join(FOLDER, os.path.relpath(place, root)))

        def change(kind: flags.Kind, place: str) -> str:
            return moved(place) if place in (used if kind == "folder" else paths) else place

        words = *flags.mapped(words, change), *(f"-I{moved(folder)}" for folder in used)
        return Sources({moved(place): _content(place) for place in paths}, words)

    @functools.cached_property
    def key(self) -> str:
        hashes = [(name, hashlib.sha256(text).hexdigest()) for name, text in self.files.items()]
        return digest(hashes, self.flags)

    @property
    def main(self) -> str:
        return next(iter(self.files))

    def codes(self) -> Iterator[str]:
        """Only names in ASCII are looked for in them, so any encoding will do."""
        texts = (text.decode("latin-1") for text in self.files.values())
        return map(headers.without_comments, texts)

    def write(self, folder: Path, macros: Params) -> dict[str, bytes]:
        """Returns what a build keeps: large libraries of headers would fill the cache."""
        files = {name: _under(macros, text) for name, text in self.files.items()}
        write_files(folder, files)
        is_small = sum(map(len, files.values())) <= _MOST_KEPT_BYTES
        return files if is_small else {self.main: files[self.main]}


def functions_in(code: str, name: str = r"[A-Za-z_]\w*") -> Iterator[Function]:
    """`code` has no comments."""
    code = headers.LITERAL.sub('""', re.sub(r"(?m)^[ \t]*#.*", "", code))
    for found in re.finditer(rf"\b({name})\s*\(", code):
        parameters, end = _listed(code, found.end(), ")")
        has_body = re.match(r"\s*(noexcept\s*)?(->[^;{]*)?\{", code[end : end + 200])
        if found[1] in _STATEMENTS or not has_body:
            continue
        head = code[max(code.rfind(sign, 0, found.start()) for sign in ";{}") + 1 : found.start()]
        opening = re.search(r"\btemplate\s*<", head)
        template = _listed(head, opening.end(), ">")[0] if opening else []
        yield Function(
            found[1], [p for p in parameters if p != "void"], "__global__" in head, template
        )


def declared_name(declaration: str) -> str:
    """Of one parameter of a function or a template."""
    if inner := re.search(r"\(\s*\*(?:\s*(?:const|_*restrict_*)\b)*\s*(\w+)\s*\)", declaration):
        return inner[1]
    bare = re.sub(r"__attribute__\s*\(\(.*\)\)|\[.*\]|=.*", "", declaration, flags=re.S)
    return "".join(re.findall(r"\w+", bare)[-1:])


def substituted(text: str, values: Mapping[str, object]) -> str:
    return re.sub(r"\w+", lambda word: str(values.get(word[0], word[0])), text)


def _listed(code: str, start: int, closing: str) -> tuple[list[str], int]:
    """What stands between commas up to the closing bracket, and where that ends."""
    parts, depth = [], 0
    for sign in re.compile(r"[][()<>,;]").finditer(code, start):
        if sign[0] == ";":
            break
        if depth <= 0 and sign[0] in (",", closing):
            parts.append(" ".join(code[start : sign.start()].split()))
            start = sign.end()
            if sign[0] == closing:
                return list(filter(None, parts)), start
        else:
            depth += (sign[0] in "([<") - (sign[0] in ")]>")
    return [], len(code)


def _under(macros: Params, text: bytes) -> bytes:
    """The file's own definition of a parameter gives way. Compilers expand none in a pragma."""
    if not macros:
        return text
    names = "|".join(macros)
    code = re.sub(
        rf"(?m)^[ \t]*#[ \t]*define[ \t]+(?:{names})(?![\w(])(?:\\\n|/(?!\*)|[^/\n])*",
        lambda found: "\n" * found[0].count("\n"),
        text.decode("latin-1"),
    )
    unrolling = r"(?m)^[ \t]*#[ \t]*pragma\b.*\bunroll.*"
    return re.sub(unrolling, lambda line: substituted(line[0], macros), code).encode("latin-1")


def _content(path: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        raise UsageError(f"{path} is no text that a compiler reads: save it as UTF-8")
    return re.sub(rb"\r\n?", b"\n", content.removeprefix(codecs.BOM_UTF8))  # NVRTC refuses a mark.
