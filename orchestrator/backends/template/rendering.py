"""Renders kernels and profilers. A user's template travels as text, with those that it includes."""

import functools
import hashlib
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2
import jinja2.meta

from orchestrator.errors import UsageError
from orchestrator.keys import digest

_HEADERS = {"", ".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tcc", ".cpp", ".cu"}


def _environment(loader: jinja2.BaseLoader, trim: bool) -> jinja2.Environment:
    return jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=trim,
        keep_trailing_newline=True,
    )


_OWN = _environment(jinja2.FileSystemLoader(Path(__file__).parent / "kernels"), trim=True)


def render(name: str, values: Mapping[str, object]) -> str:
    return _OWN.get_template(f"{name}.j2").render(values)


@dataclass(frozen=True)
class UserTemplate:
    name: str
    texts: dict[str, str]  # By their names, which count from its folder.

    @staticmethod
    @functools.cache  # A sweep keeps one text, even if the file is edited meanwhile.
    def read(path: str) -> "UserTemplate":
        file, texts = Path(path).expanduser(), {}
        waiting = [file.name]
        while waiting:
            name = waiting.pop()
            where = f"backend.path={path}" + ("" if name == file.name else f" includes {name}")
            try:
                texts[name] = (file.parent / name).read_text(encoding="utf-8-sig")
                tree = _OWN.parse(texts[name])
            except OSError as error:
                raise UsageError(f"{where}: cannot read it: {error.strerror}") from error
            except UnicodeError as error:
                raise UsageError(f"{where}: it is not text in UTF-8") from error
            except jinja2.TemplateSyntaxError as error:
                raise UsageError(f"{name}, line {error.lineno}: {error.message}") from error
            waiting += set(filter(None, jinja2.meta.find_referenced_templates(tree))) - texts.keys()
        return UserTemplate(file.name, texts)

    def render(self, values: Mapping[str, object]) -> str:
        """Blocks keep their line ends, so that a compiler's line numbers are the template's."""
        loader = jinja2.FunctionLoader(
            lambda n: (self.texts[n], n, None) if n in self.texts else None
        )
        try:
            return _environment(loader, trim=False).get_template(self.name).render(values)
        except Exception as error:  # The template is the user's, and may raise anything.
            stack = traceback.extract_tb(error.__traceback__)
            places = [f"{f.filename}, line {f.lineno}" for f in stack if f.filename in self.texts]
            known = (
                f"; there is {', '.join(values)}"
                if isinstance(error, jinja2.UndefinedError)
                else ""
            )
            message = f"{type(error).__name__}: {error}{known}"
            raise UsageError(f"{places[-1] if places else self.name}: {message}") from error


@functools.cache
def headers_digest(folder: str) -> str:
    """An edited header must build again."""
    paths = headers_in(Path(folder))
    return digest(
        [(str(p.relative_to(folder)), hashlib.sha256(p.read_bytes()).hexdigest()) for p in paths]
    )


def headers_in(root: Path) -> list[Path]:
    paths = (p for p in sorted(root.rglob("*")) if p.suffix in _HEADERS and p.is_file())
    return [p for p in paths if not any(part[0] == "." for part in p.relative_to(root).parts)]
