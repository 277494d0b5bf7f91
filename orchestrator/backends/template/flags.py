"""The files and folders that a compiler's flags name."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Literal

Kind = Literal["folder", "header", "library folder", "library", "file"]

_OPTIONS: dict[str, Kind] = {
    **dict.fromkeys(("-I", "-isystem", "-iquote", "-idirafter"), "folder"),
    **dict.fromkeys(("--include-path", "--include-directory", "--system-include"), "folder"),
    **dict.fromkeys(("-include", "-imacros", "--pre-include"), "header"),
    **dict.fromkeys(("-L", "--library-path"), "library folder"),
    "-l": "library",
    "@": "file",
}
_JOINED = re.compile(rf"({'|'.join(_OPTIONS)})(=?)(?!-|pch$)(.+)")
_INPUT = re.compile(r"[^-].*\.(c|cc|cpp|cxx|cu|hip|s|S|o|a)")


def mapped(flags: Sequence[str], change: Callable[[Kind, str], str]) -> tuple[str, ...]:
    """The flags, with each path in them changed."""
    words: list[str] = []
    for before, flag in zip(("", *flags), flags, strict=False):
        if before in _OPTIONS:
            words.append(change(_OPTIONS[before], flag))
        elif flag not in _OPTIONS and (joined := _JOINED.fullmatch(flag)):
            option, sign, path = joined.groups()
            words.append(option + sign + change(_OPTIONS[option], path))
        else:
            words.append(change("file", flag) if _INPUT.fullmatch(flag) else flag)
    return tuple(words)


def named(flags: Sequence[str], *kinds: Kind) -> list[str]:
    found = []

    def note(kind: Kind, path: str) -> str:
        if kind in kinds:
            found.append(path)
        return path

    mapped(flags, note)
    return found


def absolute(flags: Sequence[str], includes: Sequence[str]) -> tuple[str, ...]:
    """A relative path counts from the current folder, which the compiler doesn't run in."""
    folders = [*includes, *named(flags, "folder")]

    def change(kind: Kind, path: str) -> str:
        whole = os.path.abspath(os.path.expanduser(path))
        if kind == "header" and any(os.path.isfile(os.path.join(f, path)) for f in folders):
            return path
        is_path = kind.endswith("folder") or (kind != "library" and os.path.isfile(whole))
        return whole if is_path else path

    return mapped(flags, change)


def libraries(flags: Sequence[str]) -> list[str]:
    """The files that the linker looks for in the user's folders. They need not exist."""
    return [
        os.path.join(folder, file)
        for name in named(flags, "library")
        for folder in named(flags, "library folder")
        for file in ([name[1:]] if name[0] == ":" else [f"lib{name}.so", f"lib{name}.a"])
    ]
