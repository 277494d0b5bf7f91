"""Seeded masked products of every kind, and their NumPy reference."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

from orchestrator.masks import build
from orchestrator.masks.base import MaskSource
from orchestrator.masks.entries import EntryMask
from orchestrator.masks.mask import ONE_MATRIX
from orchestrator.masks.patterns import Absent
from orchestrator.ops.masked_matmul import MaskedMatmul, Spmm
from orchestrator.planning import boxes
from orchestrator.planning.planners import Bitmap, Boxes, Csr, Dense, Layout, OnDevice, Tiles
from orchestrator.planning.tiles import Work
from tests import support


class Drawn(MaskSource):
    """Random blocks, and perhaps random elements inside them."""

    blocks: float
    elements: float = 1.0
    per_head: bool = False
    seed: int = 0

    def array(self, shape, block, heads):
        random = np.random.default_rng([self.seed, *shape])
        heads = heads if self.per_head else 1
        grid = random.random((heads, -(-shape[0] // block[0]), -(-shape[1] // block[1])))
        whole = np.kron(grid < self.blocks, np.ones(block, dtype=bool))[:, : shape[0], : shape[1]]
        return whole & (random.random(whole.shape) < self.elements)

    def mask(self, shape, block, stack=ONE_MATRIX):
        array = self.array(shape, block, stack.heads)
        return build.from_strips(shape, block, len(array), lambda head, rows: array[head, rows])


@dataclasses.dataclass
class Case:
    size: tuple
    block: tuple
    w: Drawn | None = None
    i: Drawn | None = None
    o: Drawn | None = None
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def op(self):
        sizes = dict(zip("mnk", self.size, strict=True))
        blocks = dict(zip(("block_m", "block_n", "block_k"), self.block, strict=True))
        return MaskedMatmul(**{"batch": 2, "heads": 2} | sizes | blocks | self.options)

    def problem(self, dtype="float32"):
        others = {"weight_mask": self.w or Absent(), "input_mask": self.i or Absent()}
        return self.op.problem(self.o or Absent(), dtype, **others)

    def arrays(self):
        """The three masks by element, as (batch x heads, rows, columns)."""
        op, found = self.op, []
        for source, axes in ((self.w, (0, 2)), (self.i, (2, 1)), (self.o, (0, 1))):
            shape, block = ([values[a] for a in axes] for values in (self.size, self.block))
            array = source.array(shape, block, op.heads) if source else np.ones((1, *shape), bool)
            found.append(array[np.arange(op.batch * op.heads) % len(array)])
        return found

    def reference(self, w, i):
        w_mask, i_mask, o_mask = self.arrays()
        return ((w * w_mask) @ (i.swapaxes(-1, -2) * i_mask)) * o_mask


def merged(found, cost, margin=0.0):
    merger = boxes.Merger(boxes.tree(found), margin)
    while wanted := merger.wanted():
        merger.tell([cost(box) for box in wanted])
    return merger.boxes()


def planner(name, problem, most=12):
    if name in ("device", "csr", "bitmap"):
        return {"device": OnDevice, "csr": Csr, "bitmap": Bitmap}[name]()
    if name in ("dense", "tiles"):
        return Dense() if name == "dense" else Tiles()
    work = Work.of(problem)
    splits = (boxes.split(work, granularity, most) for granularity in boxes.granularities(work))
    found = next(split for split in splits if split is not None)
    if name == "merged" and len(found):
        overhead = np.prod(work.shape) / most
        found = merged(found, lambda box: (overhead + boxes.volumes(box),) * 2)
    return Boxes.of(name, found)


masks = st.none() | st.builds(
    Drawn,
    blocks=st.sampled_from([0.5, 0.1, 0.9, 0.0, 1.0]),
    elements=st.sampled_from([1.0, 0.5]),
    per_head=st.booleans(),
    seed=st.integers(0, 99),
)
cases = st.builds(
    Case,
    size=st.tuples(st.integers(1, 70), st.integers(1, 70), st.sampled_from([48, 16, 80, 13])),
    block=st.sampled_from([(2, 2, 8), (4, 4, 4), (12, 12, 12), (16, 16, 16), (5, 3, 7)]),
    w=masks,
    i=masks,
    o=masks,
    options=st.fixed_dictionaries(
        dict.fromkeys(("shared_w", "shared_i", "static_w"), st.booleans())
    ),
)
PLANS = ("dense", "cubes", "merged", "tiles")

SOME = Drawn(blocks=0.5)
FEW = Drawn(blocks=0.15, seed=1)
EXACT = Drawn(blocks=0.6, elements=0.5, seed=2)
HEADS = Drawn(blocks=0.4, elements=0.9, per_head=True, seed=3)
EMPTY = Drawn(blocks=0)
CASES = {
    "no mask": Case((40, 50, 16), (16, 16, 16)),
    "three masks, 2 x 2 x 8": Case((13, 11, 48), (2, 2, 8), SOME, SOME, SOME),
    "three exact masks, 12": Case((50, 41, 80), (12, 12, 12), EXACT, EXACT, EXACT),
    "weight, empty rows, 4": Case((37, 64, 48), (4, 4, 4), FEW, options={"static_w": True}),
    "weight, 16": Case((96, 80, 288), (16, 16, 16), SOME),
    "input, odd": Case((21, 45, 37), (5, 7, 3), i=SOME),
    "output by head": Case((70, 90, 16), (16, 40, 16), o=HEADS),
    "shared, by head": Case(
        (33, 35, 20), (8, 8, 4), HEADS, SOME, options={"shared_w": True, "shared_i": True}
    ),
    "shared input": Case((48, 32, 260), (16, 16, 16), o=EXACT, options={"shared_i": True}),
    "empty weight": Case((20, 20, 16), (4, 4, 4), EMPTY, o=SOME),
    "empty output": Case((20, 20, 16), (4, 4, 4), SOME, o=EMPTY),
}
STATIC = {"static_w": True}
# Only W has a mask, so it can be packed.
WEIGHTS = {
    "ragged, 16": Case((300, 200, 520), (16, 16, 16), SOME, options=STATIC),
    "long lists, 32": Case((70, 130, 1500), (32, 16, 32), SOME, options=STATIC),
    "empty rows, 64": Case((600, 64, 200), (64, 16, 64), FEW, options=STATIC),
    "large blocks": Case((700, 72, 300), (320, 16, 128), SOME, options=STATIC),
    "odd, exact": Case((150, 45, 83), (5, 16, 7), EXACT, options=STATIC),
    "single elements": Case((40, 20, 70), (1, 16, 1), FEW, options=STATIC),
    "changing, by head": Case((100, 258, 96), (48, 16, 24), HEADS),
    "shared, by head": Case(
        (64, 33, 64), (16, 16, 16), HEADS, options=STATIC | {"shared_w": True, "shared_i": True}
    ),
    "many matrices": Case((64, 24, 128), (16, 16, 16), SOME, options=STATIC | {"batch": 150}),
}
# Only O has a mask, so it can be stored by entry.
SAMPLED = {
    "exact": Case((70, 45, 64), (16, 16, 64), o=EXACT),
    "by head, odd": Case((33, 50, 21), (8, 8, 21), o=HEADS),
    "deep, shared": Case(
        (20, 30, 140), (4, 4, 140), o=HEADS, options={"shared_w": True, "shared_i": True}
    ),
    "single elements": Case((40, 37, 64), (1, 1, 64), o=FEW, options={"shared_i": True}),
    "empty": Case((20, 20, 64), (4, 4, 64), o=EMPTY),
}


class Graph(MaskSource):
    """Comes as entries. A few of its rows and columns have most of them, and many have none."""

    edges: int
    nodes: tuple[int, int]
    seed: int = 0

    def stored_entries(self, block):
        drawn = np.random.default_rng(self.seed).random((2, self.edges)) ** [[8], [2]]
        return EntryMask.of_entries(self.nodes, *(drawn * np.c_[list(self.nodes)]).astype(int))

    def mask(self, shape, block, stack=ONE_MATRIX):
        return self.stored_entries(block).in_blocks(block)

    def problem(self, op, width, dtype="float32", **options):
        """`width` is the side that the mask doesn't have."""
        free, own = ("n", "k") if op is Spmm else ("k", "n")
        sizes = {"batch": 1, "heads": 2, "m": self.nodes[0], own: self.nodes[1], free: width}
        return op(**sizes | {"by_entry": True} | options).problem(self, dtype)


def needed(work):
    cells = np.broadcast_to(work.output[..., None], work.shape).copy()
    for grid, axis in ((work.weight, 2), (work.input, 1)):
        if grid is not None:
            cells &= np.expand_dims(grid, axis)
    return cells


def computed(problem, device, entry):
    """The inputs and the dense output."""
    (w, i, out), layout = support.arrays_after_a_call(problem, device, entry), entry.plan.layout
    if layout is Layout.MATRIX:
        return w, i, out
    if layout is Layout.ENTRIES:
        kept = problem.masks["output"].dense()
        dense = np.zeros((problem.repeats, *kept.shape))
        dense[:, kept] = out[:, :, 0, 0]
        return w, i, dense.reshape(problem.op.output_shape())
    stored, (matrices, m, n) = layout.stored(problem), problem.op.output_shape()
    blocks = np.zeros((problem.repeats, *stored.shape, *out.shape[2:]))
    blocks[:, stored] = out
    dense = blocks.swapaxes(3, 4).reshape(matrices, -1, stored.shape[2] * out.shape[3])
    assert not dense[:, m:].any()
    assert not dense[:, :, n:].any()
    return w, i, dense[:, :m, :n]


def agrees(case, plan, device, dtype="float32", backend=None, **params):
    problem = case.problem(dtype)
    chosen = planner(plan, problem, 4) if isinstance(plan, str) else plan
    entry = support.runnable(problem, device, backend, chosen, **params)
    w, i, actual = computed(problem, device, entry)
    rounding = {"float32": 0, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
    np.testing.assert_allclose(actual, case.reference(w, i), rtol=rounding, atol=2e-4)
    return entry
