"""A JSON record with files, as one zip. Its checksums show any damage."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

# What zipfile, json and pydantic raise for a damaged one.
DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError, RuntimeError)


def packed(entry: Mapping[str, object], files: Mapping[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("entry.json", json.dumps({**entry, "files": list(files)}))
        for name, data in files.items():
            archive.writestr(f"files/{name}", data)
    return content.getvalue()


def npy(array: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def npz(arrays: Mapping[str, Any]) -> bytes:
    """At the lowest level of compression. NumPy's own takes three times as long."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    return content.getvalue()


def unpacked(source: Path | io.BufferedReader) -> tuple[dict[str, Any], dict[str, bytes]]:
    with zipfile.ZipFile(source) as archive:
        entry = json.loads(archive.read("entry.json"))
        return entry, {name: archive.read(f"files/{name}") for name in entry["files"]}
