"""Measures weights that are sparse by element, and graphs, for docs/performance.md.

    .venv/bin/python benchmarks/pruned.py [weights] [graphs] [files] [cpu] [model] [--masks FOLDER]

The first three need a GPU. It prints Markdown tables, and exits with 1 if a target is missed. Let
nothing else run meanwhile.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sweeps import Figure, Row, finish, grid_sweep, judged, table

Keys = dict[str, Any]
Results = dict[str, dict[str, Row]]  # By case, and by side.

_OURS: Keys = {"backend": "tvm"}  # With its default plan, and no tuning.
_FILE_SIZES = (1, 64), (8, 64), (1, 4096)  # Matrices and tokens. The second is the op's default.
_MODEL = "distilbert/distilbert-base-uncased"


def _peer(backend: str) -> Keys:
    plan = "auto" if backend == "cusparselt" else "csr"
    return {"backend": backend, "plan": plan, "tuning": "partial"}


def _pruned(folder: Path, m: int, k: int, sparsity: float, tokens: int) -> Keys:
    if not (path := folder / f"{m}x{k}-{sparsity}.npy").exists():
        np.save(path, np.random.default_rng(0).random((m, k), dtype=np.float32) > sparsity)
    return {"op": "spmm", "mask": "file", "mask.path": path.name, "heads": 1, "op.n": tokens}


def _graph(folder: Path, nodes: int, degree: int, skewed: str) -> Keys:
    """Its rows or its columns are skewed: a hundredth of them have a tenth of the edges."""
    random, edges = np.random.default_rng(0), nodes * degree
    even = random.integers(0, nodes, edges)
    uneven = random.permutation(nodes)[(nodes * random.random(edges) ** 2).astype(int)]
    ends = (even, uneven) if skewed == "columns" else (uneven, even)
    matrix = scipy.sparse.csr_array((np.ones(edges, bool), ends), (nodes, nodes))
    scipy.sparse.save_npz(path := folder / f"{nodes}-{skewed}.npz", matrix, compressed=False)
    return {"op": "spmm", "mask": "file", "mask.path": path.name, "heads": 1, "head_dim": 128}


def _measured(folder: Path, common: list[str], cases: dict[str, tuple[Keys, list[str]]]) -> Results:
    """Each case has its keys and its peers. It prints their table."""
    points = [
        (name, side, keys | (_OURS if side == "ours" else _peer(side)))
        for name, (keys, peers) in cases.items()
        for side in ("ours", *peers)
    ]
    rows = grid_sweep(str(folder), common, *(keys for _, _, keys in points))
    results: Results = {name: {} for name in cases}
    for (name, side, _), row in zip(points, sorted(rows, key=lambda r: r["point"]), strict=True):
        results[name][side] = row
    peers = list(dict.fromkeys(side for _, side, _ in points if side != "ours"))

    def line(name: str, sides: dict[str, Row]) -> list[object]:
        ours = sides["ours"]
        dense = None if ours["sparse_baseline"] else ours["baseline_time_us"]
        times = ours["time_us"], dense, *(sides.get(peer, {}).get("time_us") for peer in peers)
        shown = ("" if us is None else f"{us:,.{int(us < 100)}f}" for us in times)
        return [name, ours["plan_used"], *shown, f"{_lead(sides):.2f}"]

    print(f"{rows[0]['device_model']}\n")
    headers = ["case", "ran as", "ours", "dense", *peers, "best library / ours"]
    table(headers, (line(*entry) for entry in results.items()))
    return results


def _lead(sides: dict[str, Row], *over: str) -> float:
    """Over the fastest of these peers, or else of all and the baseline."""
    times = [sides[peer]["time_us"] for peer in over or sides.keys() - {"ours"}]
    times += [] if over else [sides["ours"]["baseline_time_us"]]
    return float(min(filter(None, times)) / sides["ours"]["time_us"])


def weights(folder: Path, files: list[Path]) -> list[Figure]:
    shapes = [(8192, 8192, s, 16) for s in (0.5, 0.7, 0.9)]
    shapes += [(8192, 8192, 0.9, n) for n in (1, 64)] + [(11008, 4096, 0.7, 16)]
    shapes += [(4096, 4096, 0.98, 16)]
    cases = {
        f"{m} × {k}, {s:.0%}, n = {n}": (_pruned(folder, m, k, s, n), ["cusparse"] * (s >= 0.9))
        for m, k, s, n in shapes
    }
    two_of_four = {"op": "spmm", "mask": "nm", "heads": 1, "seq_len": 4096}
    for n in (16, 4096):
        cases[f"4096 × 4096, 2:4, n = {n}"] = two_of_four | {"op.n": n}, ["cusparselt"]
    results = _measured(folder, ["device=cuda"], cases)
    return [
        (f"{name}: cuBLAS / ours", results[name]["ours"]["speedup"], "at least", target)
        for name, target in {
            "8192 × 8192, 70%, n = 16": 1.5,
            "8192 × 8192, 90%, n = 16": 2.2,
        }.items()
    ]


def graphs(folder: Path, files: list[Path]) -> list[Figure]:
    usual, by_node = _graph(folder, 2**15, 16, "columns"), {"op.transposed_i": "true"}
    cases = {
        "SpMM": usual,
        "SpMM, I as k × n": usual | by_node,
        "SpMM, I as k × n, skewed rows": _graph(folder, 2**15, 16, "rows") | by_node,
        "SDDMM": usual | {"op": "sddmm"},
        "SpMM, I as k × n, 10⁶ nodes": _graph(folder, 10**6, 20, "rows") | by_node,
    }
    results = _measured(folder, ["device=cuda"], {n: (k, ["cusparse"]) for n, k in cases.items()})
    return [
        (f"{name}: cuSPARSE / ours", _lead(results[name], "cusparse"), "at least", 1.3)
        for name in list(cases)[:2]
    ]


def files(folder: Path, files: list[Path]) -> list[Figure]:
    keys = {"op": "spmm", "mask": "file"}
    cases = {
        f"{file.name} × {heads}, n = {n}": (
            keys | {"mask.path": f"'{file}'", "heads": heads, "op.n": n},
            ["cusparse"],
        )
        for file in files
        for heads, n in _FILE_SIZES
    }
    results = _measured(folder, ["device=cuda"], cases).values()
    # No library takes a matrix without entries, so its peer only fills the output with zeros.
    leads = [_lead(sides) for sides in results if sides["ours"]["sparsity"] < 1]
    return [("files: best library / ours, worst", min(leads), "at least", 1 / 1.05)]


def cpu(folder: Path, files: list[Path]) -> list[Figure]:
    shapes = [(768, 768, 0.9), (3072, 768, 0.9), (768, 3072, 0.9), (4096, 4096, 0.9)]
    peers = ["mkl", "torch", "numpy"]
    cases = {
        f"{m} × {k}, {s:.0%}": (_pruned(folder, m, k, s, 128), peers)
        for m, k, s in (*shapes, (3072, 768, 0.7))
    }
    cases["a graph of 131,072 nodes"] = _graph(folder, 2**17, 16, "rows"), peers[:1]
    results = _measured(folder, ["device=cpu", "measure.threads=1"], cases)
    own = list(results.values())[: len(shapes)]
    return [
        ("90%: dense / ours, worst", min(one["ours"]["speedup"] for one in own), "at least", 4),
        ("90%: MKL / ours, worst", min(_lead(one, "mkl", "torch") for one in own), "at least", 1.2),
    ]


def model(folder: Path, files: list[Path]) -> list[Figure]:
    """Each layer of the encoder is pruned by itself. The two models then take turns."""
    import torch
    import transformers
    from torch.nn.utils import prune

    from orchestrator import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dense = transformers.AutoModel.from_pretrained(_MODEL).eval()
    for layer in (one for one in dense.modules() if isinstance(one, torch.nn.Linear)):
        prune.remove(prune.l1_unstructured(layer, "weight", 0.9), "weight")
    examples = [torch.randint(1000, 30000, (1, tokens)) for tokens in (32, 128, 512)]
    sparse, started = copy.deepcopy(dense), time.perf_counter()
    frame = nn.sparsify(sparse, examples, workdir=folder)
    swapped = f"{frame[frame['swapped']]['layer'].nunique()} of {frame['layer'].nunique()} layers"
    print(f"{frame['device_model'][0]}: {swapped} in {time.perf_counter() - started:.0f} s\n")

    def call(one: torch.nn.Module, ids: torch.Tensor) -> tuple[float, torch.Tensor]:
        started = time.perf_counter()
        with torch.inference_mode():
            states = one(ids, output_hidden_states=True).hidden_states
        return (time.perf_counter() - started) * 1e3, torch.stack(states)

    lines, figures = [], list[Figure]()
    for ids in examples:
        turns = [(call(dense, ids), call(sparse, ids)) for _ in range(16)][1:]
        before, after = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        error, tokens = float((turns[0][0][1] - turns[0][1][1]).abs().max()), ids.numel()
        lines.append(
            [tokens, f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}", f"{error:.0e}"]
        )
        figures.append((f"{tokens} tokens: speedup", before / after, "at least", 2))
        figures.append((f"{tokens} tokens: difference", error, "at most", 1e-4))
    table(["tokens", "dense, ms", "sparsified, ms", "speedup", "largest difference"], lines)
    return figures


def main() -> None:
    suites = {"weights": weights, "graphs": graphs, "files": files, "cpu": cpu, "model": model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--masks", type=Path, help="a folder of .mtx and .smtx files")
    parser.add_argument("--keep", type=Path, help="a folder in which the sweeps' results stay")
    args = parser.parse_args()
    found = sorted(args.masks.resolve().glob("*.*mtx")) if args.masks else []
    if "files" in args.suites and not found:
        parser.error("the suite files needs --masks, with .mtx or .smtx files in it")
    targets: dict[str, bool] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.suites:
            (folder := Path(args.keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            targets |= judged(suites[name](folder, found))
    finish({name: met for name, met in targets.items() if not met} or {"all targets": True})


if __name__ == "__main__":
    main()
