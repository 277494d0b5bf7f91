"""A file's bytes and text, within limits."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import UsageError

MOST_BYTES = 2**30  # Also once unpacked.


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


def read(path: str) -> bytes:
    """The content, unpacked if it is gzipped."""
    file = Path(path).expanduser().absolute()
    try:
        size = file.stat().st_size
        if not file.is_file():
            raise UsageError("it is not a plain file")
        check_size(size, "it is")
        content = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"its gzip stream is damaged or cut short: {error}") from error
        check_size(len(content), "unpacked, it is")
    if not content.strip():
        raise UsageError("it is empty")
    return content


def decode(content: bytes) -> str:
    """Text as Windows, Macs and spreadsheets save it, with plain line ends and spaces."""
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    # Only ASCII carries meaning, so a title in another encoding does no harm.
    text = content.decode(encoding, errors="replace")
    if "\0" in text:
        raise UsageError("it is not text, .npy or .npz")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return text.rstrip("\x1a")
