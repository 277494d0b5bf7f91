import contextlib
import gzip
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.masks.readers import content, matrix_market
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import PACKAGE
from tests.masks.saving import saved, tar_gz

MASK = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]])


def csr(array, prefix, names=("indptr", "indices", "shape")):
    matrix = scipy.sparse.csr_array(array)
    parts = matrix.indptr, matrix.indices, matrix.shape
    return {prefix + name: part for name, part in zip(names, parts, strict=True)}


def smtx(array):
    offsets, columns, shape = csr(array, "").values()
    lines = [
        f"{shape[0]}, {shape[1]}, {len(columns)}",
        *(" ".join(map(str, a)) for a in (offsets, columns)),
    ]
    return " \n".join(lines).encode() + b"\n"


def scipy_npz(form):
    return lambda a: saved(scipy.sparse.save_npz, scipy.sparse.coo_array(a).asformat(form))


def market(array):
    return saved(scipy.io.mmwrite, scipy.sparse.coo_array(array))


def tensor(dtype):
    return lambda a: safetensors.numpy.save({"w": a.astype(dtype), "bias": np.ones(3)})


WRITERS = {
    **{
        f"{t.__name__}.safetensors": tensor(t)
        for t in (bool, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
    },
    "name.tar.gz": lambda a: tar_gz({"m/m_b.mtx": market(a[:, :1]), "m/m.mtx": market(a)}),
    "bool.npy": lambda a: saved(np.save, a != 0),
    "fortran.npy": lambda a: saved(np.save, np.asfortranarray(a * -0.5).astype(">f2")),
    "dense.npz": lambda a: saved(np.savez_compressed, layout=a, seed=3),
    **{f"{form}.npz": scipy_npz(form) for form in ("csr", "csc", "coo", "bsr", "dia")},
    "prefix.npz": lambda a: saved(np.savez, **csr(a, "adj_"), names=np.array([None], object)),
    "torch.npz": lambda a: saved(np.savez, **csr(a, "w.", ("crow_indices", "col_indices", "size"))),
    "pairs.npz": lambda a: saved(
        np.savez, m_row=a.nonzero()[0], m_col=a.nonzero()[1], m_shape=a.shape
    ),
    "array.mtx": lambda a: saved(scipy.io.mmwrite, a),
    "coordinate.mtx": lambda a: saved(scipy.io.mmwrite, scipy.sparse.coo_array(a * 0.5)),
    "pattern.mtx.gz": lambda a: gzip.compress(
        saved(scipy.io.mmwrite, scipy.sparse.coo_array(a), field="pattern")
    ),
    "dlmc.smtx": smtx,
    "floats.txt": lambda a: saved(np.savetxt, a),
    "plain.csv": lambda a: saved(np.savetxt, a, fmt="%d", delimiter=","),
}


@settings(max_examples=15)
@given(st.integers(1, 14), st.integers(1, 14), st.sampled_from([0.3, 0, 1]), st.booleans())
@pytest.mark.parametrize("name", WRITERS)
def test_what_is_written_is_read(read, name, rows, columns, density, invert):
    array = (np.random.default_rng(rows).random((rows, columns)) < density) * 1
    assert read(WRITERS[name](array), name, invert=invert).tolist() == [(array ^ invert).tolist()]


@pytest.mark.parametrize("name", WRITERS)
def test_no_cut_and_no_flipped_byte_gives_anything_but_a_mask_or_a_message(read, name):
    whole = WRITERS[name](MASK)
    for place in range(0, len(whole), max(1, len(whole) // 60)):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 7
        with contextlib.suppress(UsageError):
            read(bytes(flipped), name)
        if not name.endswith((".txt", ".csv")):  # A table has no length to hold it to.
            with contextlib.suppress(UsageError):
                assert read(whole[:place], name).tolist() == [MASK.tolist()]


@pytest.mark.parametrize(
    "text",
    [
        "1;0;0;1\r\n0;0;0;0\r\n0;1;1;0",
        "\ufeffsep=;\n1,0;0,0;0,0;1,0\n0;0;0;0\n0;1;1;0\n;;;\n",
        "1\t0\t0\t1\t\n\n0\t0\t0\t0\t\n0\t1\t1\t0\t\n".encode("utf-16"),
        "Mask of layer 1\n# a comment\n  1 0 0 1\n  0 0 0 0\n  0 1 1 0\nSaved on Monday\n",
        "Größe,,,\n,,,\n1,0,0,1\n0,0,0,0\n0,1,1,0\n".encode("cp1252"),
        ",0,1,2,3\n0,1,0,0,1\n1,0,0,0,0\n2,0,1,1,0\n",
        "0,1,2,3\nTrue,False,False,True\nFALSE,FALSE,FALSE,FALSE\n0,1,1,0\n",
        '"","V1","V2","V3","V4"\n"1",1,0,0,1\n"2",0,0,0,0\n"3",0,1,1,0\n',
        "a,b,c,d\nx,1,0,0,1\ny,0,0,0,0\nz,0,1,1,0\n",
        ",1,0,0,1\n,0,0,0,0\n,0,1,1,0\n",
        "1001\r0000\r0110\r",
        "# layer 1\n1,0,0,1\n#1,1,1,1\n0,0,0,0\n% 0,0,1,1\n0,1,1,0\n",
        "# layer 1\n# head 0\n# a\n# b\nPK,1,0,0,1\n// so far\n%,0,0,0,0\n##c,0,1,1,0\n",
        "#1;1;0;0;1\n#2;0;0;0;0\n#3;0;1;1;0\n",
        "{ 1 0 0 1\n# 0 0 0 0\nno 0 1 1 0\n",
        "| 1 | 0 | 0 | 1 |\n| 0 | 0 | 0 | 0 |\n| 0 | 1 | 1 | 0 |\n",
        "[[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]]",
        "tensor([[1., 0.,\n 0., 1.],\n [0., 0., 0., 0.],\n [0., 1., 1., 0.]])",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text).tolist() == [MASK.tolist()]


TOKENS = ["[CLS]", "##ing", "#", "%", "//", "sep=", "5", "1", "no", ",", ";", '"', "\n", " a", "é"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS), min_size=2, max_size=7), st.sampled_from(",;\t"))
def test_any_token_labels_a_row(read, tokens, separator):
    tokens = [*tokens, "end"]
    array = np.random.default_rng(len(tokens)).integers(0, 2, (len(tokens),) * 2)
    text = pd.DataFrame(array, tokens, tokens).to_csv(sep=separator)
    assert read(text).tolist() == [array.tolist()]


def test_an_archive_gives_its_main_matrix_or_the_chosen_one(read, tmp_path, monkeypatch):
    (folder := tmp_path / "inner").mkdir()
    monkeypatch.chdir(folder)
    members = {"m/._m.mtx": b"\0", "../up.mtx": market(1 - MASK), "m/m.mtx": market(MASK)}
    assert (read(tar_gz(members)) == MASK).all()
    assert (read(tar_gz(members), array="up") == 1 - MASK).all()
    assert list(tmp_path.rglob("*")) == [folder]
    with pytest.raises(UsageError, match="array=n: choose from up, m"):
        read(tar_gz(members), array="n")
    monkeypatch.setattr(matrix_market, "MOST_MEMBERS", 2)
    with pytest.raises(UsageError, match="over 2 members"):
        read(tar_gz(members))


def test_of_a_large_checkpoint_only_the_chosen_tensor_counts(read, monkeypatch):
    monkeypatch.setattr(content, "MOST_BYTES", 2**20)
    tensors = {"large": np.zeros((2048, 1024), bool), "w": MASK.astype(ml_dtypes.bfloat16)}
    checkpoint = safetensors.numpy.save(tensors)
    assert (read(checkpoint, array="w") == MASK).all()
    with pytest.raises(UsageError, match="its large is over 1 MiB"):
        read(checkpoint, array="large")


def test_narrow_floats_are_read_by_a_process_that_has_not_loaded_their_types(tmp_path):
    file = tmp_path / "mask.safetensors"
    safetensors.numpy.save_file({"w": MASK.astype(ml_dtypes.bfloat16)}, file)
    code = (
        "import sys; import orchestrator.sweeps.run;"
        "from orchestrator.masks.readers import tensors;"
        "print('ml_dtypes' in sys.modules);"
        "print(tensors.read_checkpoint(sys.argv[1], None, None).sum())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, file], cwd=PACKAGE.parent)
    assert output.decode().split() == ["False", str(float(MASK.sum()))]


def test_matrix_market_mirrors_a_triangle_and_drops_stored_zeros(read):
    text = "%%MatrixMarket matrix coordinate real symmetric\r\n% µ\r\n2 2 2\r\n1 1 0\r\n2 1 -3e-9"
    assert read(text).tolist() == [[[0, 1], [1, 0]]]


def test_leading_axes_are_heads_after_an_index(read):
    stack = np.random.default_rng(0).integers(0, 2, (2, 1, 3, 4, 5))
    assert (read(saved(np.save, stack), index=1) == stack[1, 0]).all()
    assert (read(saved(np.save, stack), index=[1, 0, 2]) == stack[1, 0, 2]).all()
    assert (read(saved(np.save, stack[:1])) == stack[0, 0]).all()


def test_the_options_that_messages_offer(read):
    two = saved(np.savez, **csr(MASK, "adj_"), features=1 - MASK)
    assert (read(two, array="adj") == 1 - read(two, array="features")).all()
    assert (read(saved(np.savez, row=[0], col=[1]), shape=[1, 3]) == [0, 1, 0]).all()
    assert (read(saved(np.save, np.where(MASK, 0, -np.inf)), invert=True) == MASK).all()
    assert (read(saved(np.save, MASK), unit="block") == np.kron(MASK, np.ones((2, 3)))).all()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def header(shape):
    fields = {"descr": "|b1", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, fields)


MARKET = "%%MatrixMarket matrix coordinate real general\n"
BAD = {
    "pickle, which could run code": pickle.dumps(Trap()),
    "Python objects": saved(np.save, np.array([[Trap()]])),
    "unpickling": saved(np.savez, mask=np.array([[Trap()]])),
    "is empty": " \n",
    "index=\\[0\\]": saved(np.save, np.ones((2, 2, 3, 4, 4))),
    "holds a, b: choose one": saved(np.savez, a=MASK, b=MASK),
    "have no shape": saved(np.savez, row=[0], col=[1]),
    "column 9, outside 0 to 3": saved(np.savez, row=[0], col=[9], shape=[4, 4]),
    "holds a, b: choose one, as": safetensors.numpy.save({"b": MASK, "a": MASK}),
    "w11 and 88 more": safetensors.numpy.save({f"w{n:02}": MASK for n in range(100)}),
    "safetensors, but damaged or cut short": tensor(bool)(MASK)[:-1],
    "without an .mtx file": tar_gz({"m/m.rb": b"1", "m/m.mtx": "m.rb"}),
    "not text in UTF-8": "1,0\n0,1\n".encode("utf-32"),
    "line 2 has 'y'": "a,1,0,0\n##b,1,y,0\nc,1,1,1\n",
    "line 3 has 3 cells": "a,1,0,0\nb,1,1,0\n##c,1,1",
    "line 2 has '##b'": "0,1,0\n##b,1,1\n0,1,1\n",
    "line 2 has a negative number": "1,0\n-999,1\n",
    "NaN": saved(np.save, np.where(MASK, 1, np.nan)),
    "shape is \\(\\)": saved(np.save, np.ones(())),
    "numbers or booleans": saved(np.save, np.array([["a"]])),
    "over 1024 MiB": header((10**6, 10**6)),
    "cut short: shape": header((100, 100)) + bytes(99),
    "promises 999999999999 entries": MARKET + "9 9 999999999999\n1 1 1\n",
    "offsets would be over 1024 MiB": MARKET + "999999999 999999999 1\n1 1 1\n",
    "',' among its numbers": MARKET + "2 2 1\n1 1 0,5\n",
    "line 2 has '2'": "1,0\n1,2\n0,1\n",
    "line 1 has 'x'": "1,x,0\n1,0,0\n0,1,1\n",
    "line 3 has '7'": "1,0,0\n0,1,1\n1,7,1\n",
    "line 2 has an empty cell": "1,0,1\n1,,1\n0,1,1\n",
    "line 3 has 2 cells": "1,0,1\n1,0,1\n0,1",
    "line 1 has '3'": "3,17\n4,12\n",
    "line 1 has '#DIV/0!'": "#DIV/0!,0\n1,0\n0,1\n",
    "line 1 has '#N/A'": "#N/A,1,1,0\n",
    "line 1 has '#REF!'": "#REF!,1,0\n#REF!,0,1\n",
    "line 4 has '5'": "1,0\n1,0\n0,1\n,5\n",
    "no table of 0 and 1": "a,b\n",
    "mask=deepspeed": '{"sparse_attention": {}}',
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_its_cause(read, cause):
    with pytest.raises(UsageError, match=f"^mask file .*{cause}"):
        read(BAD[cause])


def test_what_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(content, "MOST_BYTES", 2**20)
    large = np.zeros((2048, 1024), dtype=bool)
    packed = gzip.compress(saved(np.save, large)), saved(np.savez_compressed, large)
    packed += (tar_gz({"m/m.mtx": large.tobytes()}),)
    for data in (saved(np.save, large), *packed):
        with pytest.raises(UsageError, match="over 1 MiB"):
            read(data)
