"""Writes so that a reader, or a crash, finds either a file's old content or the new."""

import fcntl
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from orchestrator.util.errors import UsageError
from orchestrator.util.keys import digest


def write_atomically(path: Path, content: bytes, durably: bool = True) -> None:
    """Unless it is written `durably`, which is slow, a power cut may leave it damaged."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_folder(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for parent in {(folder / name).parent for name in files}:
        parent.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def file_name(text: str) -> str:
    """Users' text as one harmless name. Two texts never get the same."""
    name = re.sub(r"[^A-Za-z0-9_.]|^\.", "_", text)[:100]
    return text if name == text else f"{name}-{digest(text)[:8]}"


def writable_folder(path: Path, what: str) -> Path:
    path = path.absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {what} {path}: {error.strerror}") from error
    if not os.access(path, os.W_OK):
        raise UsageError(f"cannot write to {what} {path}")
    return path


@contextmanager
def locked_folder(folder: Path, wait: bool) -> Iterator[bool]:
    """Whether no other process has it. Some network file systems can't lock, and then none has."""
    descriptor, is_ours = os.open(folder, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
    finally:
        os.close(descriptor)


def shown_path(path: Path) -> str:
    """Bytes of its name that are no UTF-8 become escapes."""
    return os.fsencode(path.resolve()).decode(errors="backslashreplace")
