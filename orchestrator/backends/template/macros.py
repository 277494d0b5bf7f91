"""Parameters that a template doesn't read through Jinja reach its code as macros."""

import re
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.backends.template.headers import LITERAL
from orchestrator.backends.template.signatures import Signature
from orchestrator.kernels.common.space import Params, Value
from orchestrator.util.errors import StageError, Status, UsageError

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LINE_END = re.compile(r"[\x00-\x08\x0a-\x1f]|(\\|\?\?/)\s*$")
_COMMENT_OR_QUOTE = re.compile(r'//|/\*|"')
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<.*", re.M)
_AT_HAND = {"T", "Args", "Stream", "Failure", "REQUIRE", "CHECK", "workspace", "stream"}
_AT_HAND |= {"launch", "workspace_bytes"}


def require_definable(axes: Mapping[str, Sequence[Value]]) -> None:
    """A value must not end its `#define`, or take the next line into it."""
    for name, values in axes.items():
        if not _NAME.fullmatch(name):
            raise UsageError(f"backend.space has {name!r}, which is no name for a macro")
        for text in map(_text, values):
            if _LINE_END.search(text) or _COMMENT_OR_QUOTE.search(LITERAL.sub("", text)):
                raise UsageError(
                    f"backend.space has {name}={text!r}, and a macro's value should be one line, "
                    "with no comment, open quote or last backslash"
                )


def require_free(names: Iterable[str], signature: Signature) -> None:
    taken = {*_AT_HAND, *signature.dimensions, *signature.derived, *signature.sizes}
    for name in sorted(taken.intersection(names)):
        raise UsageError(
            f"backend.space has {name}, which as a macro would hide the {name} that every template "
            "has: rename it, or read it through Jinja"
        )


def unused(names: Iterable[str], codes: Iterable[str]) -> list[str]:
    """Those that none of the codes has. It reads no more of the codes than it must."""
    left, rest = set(names), iter(codes)
    while left and (code := next(rest, None)) is not None:
        left -= set(re.findall(r"\w+", LITERAL.sub(" ", _INCLUDE.sub("", code))))
    return sorted(left)


def around(kernel: str, macros: Params) -> str:
    """They hold for the kernel and its headers alone, so the profiler's own names are safe."""
    defines = (f"#define {name} {_text(value)}\n" for name, value in macros.items())
    return "".join([*defines, kernel, *(f"#undef {name}\n" for name in macros)])


def require_kept(names: Iterable[str], log: str) -> None:
    """The compiler only warns where the code defines one again, and so ignores the parameter."""
    for name in names:
        if found := re.search(rf"^(.*?):? warning: ['\"]{name}['\"] (macro )?redefined", log, re.M):
            message = f"{found[1]}: {name} is a parameter, so define it only under #ifndef {name}"
            raise StageError(Status.COMPILE_ERROR, message, log)


def _text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
