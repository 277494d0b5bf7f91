"""Plans, files and the three masks, through whole sweeps."""

import numpy as np
import pytest

from tests.e2e.project import Project


def test_all_plans_on_three_masks_with_a_file(tmp_path, device):
    weight = np.kron([[1, 0, 0], [0, 1, 0], [0, 0, 1]], np.tri(16))[:44]
    np.save(tmp_path / "w.npy", weight)
    project = Project(tmp_path, lean=True)
    masks = ("weight_mask=file", "weight_mask.path=w.npy", "input_mask=causal", "mask=fixed")
    command = ("op=masked_matmul", *masks, "seq_len=48", "plan=cubes,merged,auto")
    first = project.sweep(*command, device=device.kind)
    assert (first.code, first.stderr, first.column("status")) == (0, "", ["ok"] * 3)
    cubes, merged, _ = first.rows
    assert (cubes["op.m"], cubes["op.n"], cubes["op.k"]) == (44, 48, 48)
    assert cubes["sparsity"] == pytest.approx(1 - weight.mean() * np.tri(48).mean())
    assert cubes["skipped_work"] == pytest.approx(1 - (16 * 1 + 16 * 2 + 12 * 3) / (44 * 9))
    flops = 2 * 3 * (weight @ np.tri(48)).sum()
    assert cubes["tflops"] == pytest.approx(flops / cubes["time_us"] / 1e6)
    assert "mask has no empty 16 x 16 block" in first.stdout
    assert (cubes["boxes"], cubes["padding"], cubes["builds"]) == (3, 0, 6)
    assert cubes["launches"] > cubes["boxes"]
    assert merged["boxes_before_merging"] == 3 >= merged["boxes"] >= merged["boxes_after_merging"]
    assert all(merged[f"{stage}_ms"] > 0 for stage in ("split", "merge", "build"))
    pictures = {path.stem for path in project.artifacts(merged["run_id"]).glob("*.png")}
    plans = {"plan", "plan_before_merging", "plan_after_merging"}
    assert pictures == {"mask", "weight_mask", "input_mask", *plans}
    assert (
        project.artifacts(project.parent_of(first).info.run_id) / "plots/plan_vs_point.png"
    ).exists()

    # A refresh measures the same plans again: it builds nothing and leaves the costs as they are.
    cache = tmp_path / "kernelsweep-cache/v1"
    kept = {p: p.stat().st_ino for kind in ("builds", "costs") for p in cache.glob(f"{kind}/*/*")}
    again = project.sweep(*command[:-1], "plan=merged", "cache=refresh", device=device.kind)
    assert any("costs" in path.parts for path in kept)
    assert kept == {p: p.stat().st_ino for k in ("builds", "costs") for p in cache.glob(f"{k}/*/*")}
    assert (again.rows[0]["boxes"], again.rows[0]["cached"]) == (merged["boxes"], False)


def test_a_shape_is_compiled_once_in_a_sweep_and_the_database_can_be_off(tmp_path):
    project, log = Project(tmp_path, lean=True), tmp_path / "log"
    masks = ("mask=window", "mask.local=1", "seq_len=32,48")
    outcome = project.sweep(
        "backend=logged",
        f"backend.log={log}",
        *masks,
        "plan=merged",
        "plan.database=false",
        "baseline=own",
    )
    assert (outcome.code, outcome.column("boxes_before_merging")) == (0, [2, 3])
    builds = list(tmp_path.glob("kernelsweep-cache/v1/builds/*/*"))
    linked = 2 + sum(r["boxes_after_merging"] < r["boxes_before_merging"] for r in outcome.rows)
    assert log.read_text().count("compile") == len(builds) - linked
    assert not (tmp_path / "kernelsweep-cache/v1/costs").exists()


def test_the_experiment_has_its_points(tmp_path):
    outcome = Project(tmp_path, lean=True).sweep(
        "+experiment=split_merge", "dtype=float16", "plan=cubes,tiles"
    )
    sizes = [("stride", n) for n in range(128, 1921, 128)]
    assert [(row["plan"], row["mask"], row["seq_len"]) for row in outcome.rows] == [
        (plan, *size)
        for grid in (sizes, [("fixed", 512)])
        for plan in ("cubes", "tiles")
        for size in grid
    ]


def test_a_key_of_a_swept_group_needs_not_be_in_the_groups_default(tmp_path):
    plans = ("plan=cubes,merged", "plan.granularity=[2,2,1]")
    masks = ("op=masked_matmul", "input_mask=random,bigbird", "input_mask.seed=7")
    outcome = Project(tmp_path, lean=True).sweep("dtype=float16", *plans, *masks)
    assert outcome.column("input_mask.seed") == [7] * 4
    assert outcome.rows[0]["name"] == "masked_matmul stride plan=cubes input_mask=random"


def test_files_are_found_from_where_the_command_was_typed(tmp_path):
    (tmp_path / "rules.py").write_text("def odd(head, i, j):\n    return (head + i + j) % 2 == 1\n")
    (tmp_path / "m.csv").write_text("1,1,0\n0,1,1\n")
    parts = ("mask@mask.a=file", "mask.a.path=m.csv", "mask@mask.b=function")
    parts += ("mask.b.function=rules.py:odd",)
    outcome = Project(tmp_path, lean=True).run(
        "hydra.job.chdir=true", "op=spmm", "dtype=float16", "mask=intersection", *parts
    )
    (row,) = outcome.rows
    assert (row["op.m"], row["op.k"], row["seq_len"]) == (2, 3, None)
    assert (row["mask.a"], row["mask.a.path"], row["sparsity"]) == ("file", "m.csv", 1 - 1 / 3)
