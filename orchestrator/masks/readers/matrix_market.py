"""Matrix Market through SciPy, by itself or in one of SuiteSparse's archives."""

import io
import itertools
import re
import tarfile
from pathlib import PurePosixPath

import numpy as np

from orchestrator.masks.readers.content import check_size, choose
from orchestrator.masks.readers.sparse import Sparse, from_coo
from orchestrator.util.errors import UsageError

# As people write it. SciPy takes only the standard spelling.
BANNER = re.compile(r"^\s*%+\s*MatrixMarket", re.IGNORECASE)
_OF_NUMBERS = str.maketrans("", "", "0123456789.eE+- \t\n")


def read(text: str) -> Sparse | np.ndarray:
    from scipy.io import mminfo, mmread

    if not BANNER.match(text):
        raise UsageError("it does not start with %%MatrixMarket")
    text = BANNER.sub("%%MatrixMarket", text, count=1)
    banner, _, rest = text.partition("\n")
    body = re.sub(r"\n[ \t]*%.*", "\n", f"\n{rest}")  # Lines stay, for the numbers in messages.
    # SciPy reads as much of a number as it understands, and would take 0,5 for a zero.
    is_plain = not body.translate(_OF_NUMBERS)  # A graph has too many for the search below.
    if not is_plain and (
        odd := re.search(r"[^\s\d.eE+-]", re.sub(r"(?i)inf(inity)?|nan", "", body))
    ):
        raise UsageError(f"it has {odd[0]!r} among its numbers")
    content = f"{banner}{body}\n".encode()
    try:
        rows, columns, entries, form, _, symmetry = mminfo(io.BytesIO(content))
        if symmetry != "general" and rows != columns:
            raise UsageError(f"it is {symmetry}, but not square")
        if form == "array":
            entries = rows * columns
            if symmetry != "general":
                entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        # SciPy allocates for what the header promises, and fills some missing values with zeros.
        if entries != (found := len(re.findall(r"\n[ \t]*(\S)", body)) - 1):
            raise UsageError(f"it promises {entries} entries, and has {found}: is it cut short?")
        if not rows or not columns:
            return np.empty((0, 0))
        matrix = mmread(io.BytesIO(content), spmatrix=False)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise UsageError(f"it is not valid Matrix Market: {error}") from error
    if isinstance(matrix, np.ndarray):
        return matrix
    return from_coo((rows, columns), matrix.row, matrix.col, matrix.data)


MOST_MEMBERS = 10_000


def is_tar(content: bytes) -> bool:
    return content[257:265] in (b"ustar\x0000", b"ustar  \x00")


def matrix_in(content: bytes, wanted: str | None) -> bytes:
    """The content of the Matrix Market file that is `wanted`, or else of the main one."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            members = list(itertools.islice(archive, MOST_MEMBERS + 1))
            if len(members) > MOST_MEMBERS:
                raise UsageError(f"it has over {MOST_MEMBERS:,} members, which is the limit")
            member = _chosen(members, wanted)
            check_size(member.size, f"unpacked, its {member.name} is")
            stream = archive.extractfile(member)
            assert stream  # It is a plain file.
            return stream.read()
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"its tar archive is damaged or cut short: {error}") from error


def _chosen(members: list[tarfile.TarInfo], wanted: str | None) -> tarfile.TarInfo:
    files = {PurePosixPath(member.name): member for member in members if member.isfile()}
    # A Mac adds a file ._NAME for each file NAME.
    paths = [p for p in files if p.suffix.lower() == ".mtx" and not p.name.startswith("._")]
    if not paths:
        raise UsageError(
            "it is a tar archive without an .mtx file: from SuiteSparse, take the Matrix Market one"
        )
    by_stem = {path.stem: path for path in paths}
    named = by_stem if len(by_stem) == len(paths) else {str(p.with_suffix("")): p for p in paths}
    main = [name for name, path in named.items() if path.stem == path.parent.name]
    if wanted is None and len(main) == 1:
        wanted = main[0]
    return files[named[choose(list(named), wanted and wanted.removesuffix(".mtx"))]]
