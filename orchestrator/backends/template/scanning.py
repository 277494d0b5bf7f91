"""Turns a compiler's list of the files that it read into a build's dependencies."""

import os

from orchestrator.backends.dependencies import ABSENT, Dependencies, file_digest
from orchestrator.backends.template import flags, headers
from orchestrator.backends.template.compilers import Command
from orchestrator.util import working_dir
from orchestrator.util.errors import StageError, Status


def scan(command: Command, source: str) -> Dependencies:
    """`command` has this node's paths."""
    read = command.files_read(source)
    linked = [*flags.named(command.flags, "file"), *flags.libraries(command.flags)]
    own = [path for path in linked if os.path.isabs(path) and not headers.is_system(path)]
    here = {path: file_digest(path) for path in (*read, *own)}
    here |= _other_places(source, read, command.folders)
    copies = {
        working_dir.original(path): here[path]
        for path in here
        if not working_dir.is_nodes_own(path)
    }
    on_node = {path: here[path] for path in here if working_dir.is_nodes_own(path)}
    return Dependencies(on_node | copies, frozenset(on_node.keys() - copies.keys()))


def require_unchanged(dependencies: Dependencies) -> None:
    """Else the build would be stored under the key of other headers."""
    for path, content in dependencies.files.items():
        is_users = content != ABSENT and not headers.is_system(path)
        here = path if path in dependencies.on_node else working_dir.copy_of(path)
        if is_users and file_digest(here) != content:
            message = f"{path} was edited during the build, or differs between the nodes"
            raise StageError(Status.COMPILE_ERROR, message, transient=True)


def _other_places(source: str, read: list[str], folders: list[str]) -> dict[str, str]:
    """Where a new file, or a link that is pointed elsewhere, would change what is read."""
    codes = {path: headers.read(path) for path in read if not headers.is_system(path)}
    names = {os.path.basename(path) for path in read}
    names |= {p.removeprefix(f"{f}/") for p in read for f in folders if p.startswith(f"{f}/")}
    places = {os.path.join(folder, name) for folder in folders for name in names}
    tested = set()
    for path, code in (codes | {"": headers.without_comments(source)}).items():
        searched = [os.path.dirname(path), *folders] if path else folders
        places |= {os.path.join(f, n) for f in searched for n in headers.included_names(code)}
        tested |= {os.path.join(f, n) for f in searched for n in headers.tested_names(code)}
    real = set(map(os.path.realpath, codes))
    return {
        place: file_digest(place)
        for place in (places | tested).difference(read)
        if place in tested or not os.path.isfile(place) or os.path.realpath(place) in real
    }
