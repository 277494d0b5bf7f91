import itertools

import pytest

from orchestrator.masks.file import File

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")

    def file_of(data, suffix="", **options):
        path = folder / f"{next(NUMBERS)}{suffix}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return File(path=str(path), **options)

    return file_of


@pytest.fixture(scope="session")
def read(file_of):
    def read(data, suffix="", block=(2, 3), **options):
        file = file_of(data, suffix, **options)
        return file.mask(file.extent(block)[2:4], block).dense().astype(int)

    return read
