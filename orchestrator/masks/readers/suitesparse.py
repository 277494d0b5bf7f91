"""SuiteSparse's .tar.gz, which has NAME/NAME.mtx beside right-hand sides and notes.

It is read in memory, so its members' names never reach the disk.
"""

import io
import itertools
import tarfile
from pathlib import PurePosixPath

from orchestrator.masks.readers.content import check_size, choose
from orchestrator.util.errors import UsageError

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
