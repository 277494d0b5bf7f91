"""A file's bytes and text, within limits."""

import difflib
import gzip
import io
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import webencodings

from orchestrator.util.errors import UsageError

MOST_BYTES = 2**30  # Also once unpacked.
_MOST_LISTED = 12


@contextmanager
def about(path: str) -> Iterator[None]:
    """Puts the file's name before each message."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"mask file {path}: {error}") from error


def check_size(size: int, what: str, limit: int | None = None) -> None:
    limit = limit or MOST_BYTES
    if size > limit:
        raise UsageError(f"{what} over {limit // 2**20} MiB, which is the limit")


def is_too_large(file: Path) -> bool:
    return file.stat().st_size > MOST_BYTES


@contextmanager
def plain_file(path: str) -> Iterator[Path]:
    """Also turns the errors of reading it into messages."""
    file = Path(path).expanduser().absolute()
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            raise UsageError("it is not a plain file")
        yield file
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror or error}") from error


def read(path: str, limit: int | None = None) -> bytes:
    """The content, unpacked if it is gzipped."""
    limit = limit or MOST_BYTES
    with plain_file(path) as file:
        check_size(file.stat().st_size, "it is", limit)
        content = file.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"its gzip stream is damaged or cut short: {error}") from error
        check_size(len(content), "unpacked, it is", limit)
    if not content.strip():
        raise UsageError("it is empty")
    return content


def decode(content: bytes) -> str:
    """Text as Windows, Macs and spreadsheets save it, with plain line ends and spaces."""
    # Only ASCII carries meaning, so a title in another encoding does no harm.
    text: str = webencodings.decode(content, "utf-8", errors="replace")[0]
    if "\0" in text:
        raise UsageError(
            "it is not text in UTF-8, nor in UTF-16 with a byte order mark, "
            "nor .npy, .npz, safetensors or .tar.gz"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return text.rstrip("\x1a")


def choose(options: Sequence[str], wanted: str | None) -> str:
    """One of the matrices in a file, by the key `array`."""
    if wanted is None and len(options) > 1:
        raise UsageError(f"it holds {listed(options)}: choose one, as with array={options[0]}")
    if wanted is not None and wanted not in options:
        similar = difflib.get_close_matches(wanted, options, _MOST_LISTED, cutoff=0.3)
        nearest_first = list(dict.fromkeys([*similar, *options]))
        raise UsageError(f"array={wanted}: choose from {listed(nearest_first)}")
    return options[0] if wanted is None else wanted


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
