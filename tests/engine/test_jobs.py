import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.engine.jobs import Reply, pickled
from orchestrator.runtime.build import Build


@given(st.lists(st.sampled_from([0, 1, 102_399, 102_400, 300_000]), max_size=4), st.booleans())
def test_only_the_large_files_of_builds_travel_apart(sizes, is_writable):
    build = Build(files={str(n): bytes([n]) * size for n, size in enumerate(sizes)})
    table = np.frombuffer((bytearray if is_writable else bytes)(b"\1" * 200_000), np.int32)
    data, files = pickled((build, table))
    assert list(map(len, files)) == [size for size in sizes if size >= 102_400]
    again, same = Reply(data, 0, files=files).unpickled()
    assert (again, (same == table).all(), same.flags.writeable) == (build, True, is_writable)
    assert {type(file) for file in again.files.values()} <= {bytes}
    assert all(pickle.loads(pickle.dumps(build, protocol)) == build for protocol in (4, 5))
