"""Renders kernels and profilers. A user's template travels as text, with those that it includes."""

import glob
import itertools
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import jinja2.meta
from jinja2 import nodes

from orchestrator.backends.template import headers
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import PACKAGE
from orchestrator.util.templates import environment
from orchestrator.util.working_dir import files_in

_HEADERS = {"", ".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tcc", ".cpp", ".cu"}
_HEADERS |= {".h++", ".tpp", ".txx", ".ixx", ".def", ".c", ".cc", ".cxx", ".hip"}
_FOLDERS = [Path(__file__).parent / "profiler", *sorted(PACKAGE.glob("kernels/*/"))]
_EXPRESSION = re.compile(r"\$\{(\w*)\}")  # In an outline.


_OWN = environment(jinja2.FileSystemLoader(_FOLDERS))
_PARSER = environment(jinja2.BaseLoader(), trim=False)
_PARSER.globals = {}  # A parameter may be named `range`.


def render(name: str, values: Mapping[str, object]) -> str:
    return _OWN.get_template(f"{name}.j2").render(values)


@dataclass(frozen=True)
class UserTemplate:
    """The file of `backend.path`, with the templates that it includes."""

    name: str
    texts: dict[str, str]  # By their names, which count from its folder.
    variables: tuple[str, ...]  # Those that Jinja reads.
    # The code of all branches, without comments. ${name} stands for a variable, and ${} for any
    # other expression.
    outline: str

    @staticmethod
    @per_sweep  # A sweep keeps one text, even if the file is edited meanwhile.
    def read(path: str) -> "UserTemplate":
        file, texts = Path(path).expanduser(), {}
        waiting, variables, outlines = [file.name], set(), {}
        while waiting:
            name = waiting.pop()
            where = f"backend.path={path}" + ("" if name == file.name else f" includes {name}")
            try:
                texts[name] = (file.parent / name).read_text(encoding="utf-8-sig")
                tree = _PARSER.parse(texts[name])
                outlines[name] = _outline(tree)
                variables |= jinja2.meta.find_undeclared_variables(tree)
            except OSError as error:
                raise UsageError(f"{where}: cannot read it: {error.strerror}") from error
            except UnicodeError as error:
                raise UsageError(f"{where}: it is not text in UTF-8") from error
            except jinja2.TemplateSyntaxError as error:
                raise UsageError(f"{name}, line {error.lineno}: {error.message}") from error
            waiting += set(filter(None, jinja2.meta.find_referenced_templates(tree))) - texts.keys()
        outline = "\n".join(text for _, text in sorted(outlines.items()))
        return UserTemplate(file.name, texts, tuple(sorted(variables)), outline)

    @property
    def code(self) -> str:
        """What it gives the compiler, in any branch, apart from Jinja's expressions."""
        return _EXPRESSION.sub(" ", self.outline)

    def header_patterns(self, axes: Mapping[str, Sequence[object]]) -> Iterator[str]:
        """For `glob`: the headers that it may include with these values of its parameters."""
        for name in headers.included_names(self.outline):
            parts = _EXPRESSION.split(name)
            choices = (
                [glob.escape(str(value)) for value in (axes.get(part, []) if at % 2 else [part])]
                or ["*"]
                for at, part in enumerate(parts)
            )
            yield from map("".join, itertools.product(*choices))

    def render(self, values: Mapping[str, object]) -> str:
        """Blocks keep their line ends, so that a compiler's line numbers are the template's."""
        loader = jinja2.FunctionLoader(
            lambda n: (self.texts[n], n, None) if n in self.texts else None
        )
        try:
            return environment(loader, trim=False).get_template(self.name).render(values)
        except Exception as error:  # The template is the user's, and may raise anything.
            stack = traceback.extract_tb(error.__traceback__)
            places = [f"{f.filename}, line {f.lineno}" for f in stack if f.filename in self.texts]
            known = f"; there is {', '.join(values)}" * isinstance(error, jinja2.UndefinedError)
            message = f"{type(error).__name__}: {error}{known}"
            raise UsageError(f"{places[-1] if places else self.name}: {message}") from error


def _outline(tree: nodes.Template) -> str:
    def piece(node: nodes.Node) -> str:
        if isinstance(node, nodes.TemplateData):
            return node.data
        return f"${{{node.name}}}" if isinstance(node, nodes.Name) else "${}"

    written = (piece(node) for output in tree.find_all(nodes.Output) for node in output.nodes)
    texts = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return "\n".join(map(headers.without_comments, ["".join(written), *texts]))


def headers_in(root: Path) -> list[Path]:
    """Those with a header's suffix, and those that they include from this folder."""
    paths = {path for path in files_in(root) if path.suffix in _HEADERS}
    reached = headers.reached((glob.escape(str(path)) for path in paths), [str(root)])
    inside = (Path(path) for path, _ in reached if ".." not in Path(path).parts)
    return sorted(paths.union(path for path in inside if path.is_relative_to(root)))
