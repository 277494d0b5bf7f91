"""Measures our kernels beside their peers, for the first tables of docs/performance.md.

    .venv/bin/python benchmarks/sparse.py [SUITE...]

The suites are sddmm, spmm and attention on a GPU, and cpu and cpu-tuning. By default it
runs all that this machine can. It prints Markdown tables, and exits with 1 if a target is missed.
Let nothing else run meanwhile.
"""

import argparse
import csv
import operator
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

import kernel_cases
from kernel_cases import Case
from sweeps import Figure, Row, finish, grid_sweep, judged, table

from orchestrator.report.curves import break_even
from orchestrator.util import devices

# A side is a back end and a tuning.
_TVM, _TVM_TUNED = ("tvm", "none"), ("tvm", "partial")
_TRITON_TUNED = "triton", "partial"
_TORCH, _TORCH_TUNED = ("torch", "none"), ("torch", "partial")

Side = tuple[str, str]
Results = dict[Case, dict[Side, Row]]


def measured(folder: Path, common: list[str], sides: dict[Case, list[Side]]) -> Results:
    """One sweep, in which any failure ends the benchmark."""
    points = [(case, side) for case, own in sides.items() for side in own]
    grids = (case.grid | {"backend": side[0], "tuning": side[1]} for case, side in points)
    rows = grid_sweep(str(folder), ["plan=tiles", "roofline=true", *common], *grids)
    results: Results = {case: {} for case in sides}
    for (case, side), row in zip(points, sorted(rows, key=lambda r: r["point"]), strict=True):
        if row["status"] != "ok":
            raise SystemExit(f"{row['name']}: {row['status']}: {row['error']}")
        results[case][side] = row
    print("{device_model}: {peak_tflops:.3g} TFLOP/s, {peak_gbps:.4g} GB/s\n".format_map(rows[0]))
    return results


def _ours(sides: dict[Side, Row]) -> float:
    return float(min(row["time_us"] for side, row in sides.items() if side[0] != "torch"))


def _floor(row: Row) -> float:
    return float(row["time_us"] * (row["roofline_share"] or 0))


def _us(time: float) -> str:
    return f"{time:.{1 if time < 100 else 0}f}"


def _times(results: Results, columns: dict[str, Side]) -> None:
    def line(case: Case, sides: dict[Side, Row]) -> list[object]:
        ours, dense = _ours(sides), sides[_TVM]["baseline_time_us"]
        peer = sides[_TORCH_TUNED]["time_us"]
        times = (sides[side]["time_us"] for side in columns.values())
        return [
            *(case.block, case.name),
            *map(_us, (_floor(sides[_TVM]), *times, dense)),
            *(f"{other / ours:.2f}" for other in (peer, dense)),
        ]

    headers = ["block", "mask", "floor", *columns, "dense", "torch / ours", "dense / ours"]
    table(headers, (line(*entry) for entry in results.items()))


_COLUMNS = {"TVM": _TVM, "TVM, tuned": _TVM_TUNED, "Triton, tuned": _TRITON_TUNED}
_COLUMNS |= {"torch, tuned": _TORCH_TUNED}


def _on_patterns(folder: Path, op: str, *blocks: int) -> Results:
    sides = {case: list(_COLUMNS.values()) for case in kernel_cases.on_patterns(op, blocks)}
    _times(results := measured(folder, ["device=cuda"], sides), _COLUMNS)
    return results


def attention(folder: Path) -> dict[str, bool]:
    """On SDDMM's masks of whole blocks. attention_peers.py has the masks that models use."""
    results = _on_patterns(folder, "attention", 16, 64)
    small, large = (
        _lead(results, "attention", 16, without="random"),
        _lead(results, "attention", 64),
    )
    return judged(
        [
            ("attention, block 16 without the random mask: torch / ours", small, "at least", 1.8),
            ("attention, block 64: torch / ours", large, "at least", 1.2),
            *_among_ours(results, "attention"),
        ]
    )


def sddmm(folder: Path) -> dict[str, bool]:
    results = _on_patterns(folder, "sddmm", 16, 32, 64)
    figures: list[Figure] = [
        (f"SDDMM, block {b}: torch / ours", _lead(results, "sddmm", b), "at least", target)
        for b, target in {16: 4, 32: 2, 64: 1.15}.items()
    ]
    # On an H100, writing the dense output takes 328 µs, and reading the inputs 11.
    above = (
        _ours(sides) / (328 * (1 - sides[_TVM]["sparsity"]) + 11)
        for case, sides in results.items()
        if case.name in ("stride", "fixed")
    )
    figures.append(("SDDMM, stride and fixed: ours / floor, worst", max(above), "at most", 1.35))
    return judged([*figures, *_among_ours(results, "sddmm")])


def spmm(folder: Path) -> dict[str, bool]:
    cases, columns = kernel_cases.spmm(), _COLUMNS | {"torch": _TORCH}
    sides = {case: list(columns.values()) for case in cases}
    sides |= {case: [_TVM] for case in kernel_cases.around_break_even()}
    results = measured(folder, ["device=cuda"], sides)
    _times(main := {case: results[case] for case in cases}, columns)
    leads: Iterable[Figure] = (
        (f"SpMM, block {b}: {name} / ours", _lead(main, "spmm", b, peer), "at least", target)
        for name, peer in {"tuned torch": _TORCH_TUNED, "torch's defaults": _TORCH}.items()
        for b, target in {16: 4.5, 32: 2.5, 64: 1.5, 128: 1.4}.items()
    )
    return judged([*leads, *_break_evens(results), *_among_ours(main, "spmm")])


def _lead(
    results: Results, op: str, block: int, peer: Side = _TORCH_TUNED, without: str = ""
) -> float:
    return geometric_mean(
        sides[peer]["time_us"] / _ours(sides)
        for case, sides in results.items()
        if (case.op, case.block) == (op, block) and case.name != without
    )


def _break_evens(results: Results) -> Iterable[Figure]:
    for block, target in {16: 0.55, 32: 0.35, 64: 0.2}.items():
        rows = [s[_TVM] for case, s in results.items() if (case.op, case.block) == ("spmm", block)]
        found = break_even(sorted(rows, key=lambda row: row["sparsity"]))
        assert found
        yield f"SpMM, block {block}: TVM's break-even sparsity", found.sparsity, "at most", target


def _among_ours(results: Results, op: str) -> Iterable[Figure]:
    behind = {case: sides[_TVM]["time_us"] / _ours(sides) for case, sides in results.items()}
    mean = geometric_mean(ratio for case, ratio in behind.items() if case.op == op)
    yield f"{op}: TVM / our best", mean, "at most", 1.3
    yield f"{op}: `tuning=none` / our best, worst case", max(behind.values()), "at most", 1.15


def cpu(folder: Path) -> dict[str, bool]:
    common = ["device=cpu", "measure.max_time=15"]
    results = measured(folder, common, {case: [_TVM] for case in kernel_cases.cpu()})
    lines: dict[tuple[str, int, str], list[Row]] = {}
    for case, sides in results.items():
        lines.setdefault((case.op, case.block, case.name), []).append(sides[_TVM])

    def efficiency(row: Row) -> float:
        return float(row["speedup"] * (1 - row["sparsity"]))

    def cell(row: Row) -> str:
        return f"{row['speedup']:.2f} ± {row['speedup_ci']:.2f} ({efficiency(row):.2f})"

    def worst(op: str, of: Callable[[Row], float]) -> float:
        return min(of(row) for key, rows in lines.items() if key[0] == op for row in rows)

    lengths = (f"{row['seq_len']} tokens" for row in next(iter(lines.values())))
    table(["op", "block", "mask", *lengths], ([*k, *map(cell, v)] for k, v in lines.items()))
    speedup = operator.itemgetter("speedup")
    return judged(
        [
            ("SDDMM: speedup × density, worst", worst("sddmm", efficiency), "at least", 0.9),
            ("SpMM: speedup × density, worst", worst("spmm", efficiency), "at least", 0.75),
            ("attention: speedup, worst", worst("attention", speedup), "at least", 2.5),
        ]
    )


def cpu_tuning(folder: Path) -> dict[str, bool]:
    """A CPU's speed drifts between points, so the whole short list takes turns in the final."""
    common = ["device=cpu", "measure.max_time=10", "++tuning.finalists=9"]
    results = measured(folder, common, {case: [_TVM_TUNED] for case in kernel_cases.cpu()})
    behind: dict[str, list[float]] = {}
    for case, sides in results.items():
        with (folder / "out" / "trials" / f"{sides[_TVM_TUNED]['point']}.csv").open() as file:
            trials = list(csv.DictReader(file))
        keys = [key for key in trials[0] if key.startswith("kernel.")]
        kernel = operator.itemgetter(*keys)
        times = {kernel(t): float(t["time_us"]) for t in trials if t["stage"] == "final"}
        behind.setdefault(case.op, []).append(times[kernel(trials[0])] / min(times.values()))
    return judged(
        (f"{op}: `tuning=none` / the short list's best, worst", max(ratios), "at most", 1.15)
        for op, ratios in behind.items()
    )


def main() -> None:
    suites = {"sddmm": sddmm, "spmm": spmm, "attention": attention}
    suites |= {"cpu": cpu, "cpu-tuning": cpu_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar=" | ".join(suites))
    parser.add_argument("--keep", type=Path, help="a folder in which the sweeps' results stay")
    args = parser.parse_args()
    if unknown := set(args.suites) - suites.keys():
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    targets: dict[str, bool] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.suites or (suites if devices.probe().gpus else ["cpu", "cpu-tuning"]):
            folder = Path(args.keep or scratch, name)
            folder.mkdir(parents=True, exist_ok=True)
            targets |= suites[name](folder)
    finish({name: met for name, met in targets.items() if not met} or {"all targets": True})


if __name__ == "__main__":
    main()
