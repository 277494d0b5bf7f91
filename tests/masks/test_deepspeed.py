import json

import pytest

from orchestrator.masks.deepspeed import DeepSpeed
from orchestrator.masks.mask import Stack
from orchestrator.util.errors import UsageError

ONE_WAY = {"attention": "unidirectional"}


def source(folder, **section):
    path = folder / "ds.json"
    path.write_text(json.dumps({"fp16": {}, "sparse_attention": section}))
    return DeepSpeed(path=str(path), seed=0)


def drawn(grid):
    return " ".join("".join(".#"[int(kept)] for kept in row) for row in grid)


@pytest.mark.parametrize(
    ("section", "picture"),
    [
        ({"mode": "dense"}, "##### ##### ##### ##### #####"),
        ({"num_local_blocks": 2}, "##.## ##.## .#### .#### .#.##"),
        ({"num_local_blocks": 2, **ONE_WAY}, "#.... ##... .##.. .###. .#.##"),
        ({"horizontal_global_attention": True}, "##### ##### ##### ##### #####"),
        (
            {"num_local_blocks": 3, "horizontal_global_attention": True},
            "###.# ###.# ##### ..### #####",
        ),
        ({"mode": "variable", "local_window_blocks": [1, 2]}, "#.... ###.. ###.. #..## #..##"),
        (
            {"mode": "variable", "local_window_blocks": [1], **ONE_WAY}
            | {"global_block_indices": [1], "global_block_end_indices": [3]},
            "#.... .##.. .##.. .###. .##.#",
        ),
        ({"mode": "bigbird"}, "##### ###.. ####. #.### #..##"),
        ({"mode": "bigbird", **ONE_WAY}, "#.... ##... ###.. #.##. #..##"),
        ({"mode": "bslongformer", "global_block_indices": [4, 9]}, "##..# ###.# .#### ..### #####"),
        ({"mode": "local"}, "#.... ##... .##.. ..##. ...##"),
    ],
)
def test_each_mode_by_sight(tmp_path, section, picture):
    assert (
        drawn(source(tmp_path, **section).mask((80, 80), (16, 16), Stack(heads=2)).blocks[0])
        == picture
    )


def test_each_head_takes_another_global_block_and_the_layout_keeps_its_own_block(tmp_path):
    per_head = {"different_layout_per_head": True, "num_different_global_patterns": 2}
    config = source(tmp_path, block=32, num_local_blocks=2, **per_head)
    mask = config.mask((128, 128), (32, 32), Stack(heads=3))
    first, second = "##.# ##.# .### .###", "###. ###. #.## #.##"
    assert [drawn(grid) for grid in mask.blocks] == [first, second, first]
    for block in (16, 24, 64):
        assert (
            config.mask((128, 128), (block, block), Stack(heads=3)).dense() == mask.dense()
        ).all()


def test_random_blocks_are_seeded_and_look_back_only(tmp_path):
    config = source(tmp_path, mode="bigbird", num_random_blocks=2, block=1, **ONE_WAY)
    (grid,) = config.mask((40, 40), (1, 1)).blocks
    assert not any(row[i + 1 :].any() for i, row in enumerate(grid))
    assert grid.sum(axis=1).max() == 5
    assert (grid != config.model_copy(update={"seed": 1}).mask((40, 40), (1, 1)).blocks).any()


def picture_of(path, text):
    path.write_text(text)
    return drawn(DeepSpeed(path=str(path), seed=0).mask((160, 160), (16, 16)).blocks[0])


def test_a_config_is_hjson(tmp_path):
    text = """// As DeepSpeed reads it.
        sparse_attention: {
          mode: bigbird
          /* wider */ "num_sliding_window_blocks": 5,  # than the default
        }"""
    plain = '{"mode": "bigbird", "num_sliding_window_blocks": 5}'
    assert picture_of(tmp_path / "a", text) == picture_of(tmp_path / "b", plain)


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("Dense", {"mode": "dense"}),
        ("Fixed", {"mode": "fixed"}),
        ("Variable", {"mode": "variable"}),
        ("BigBird", {"mode": "bigbird", "num_random_blocks": 1}),
        ("BSLongformer", {"mode": "bslongformer"}),
        ("LocalSlidingWindow", {"mode": "local"}),
    ],
)
def test_a_class_stands_for_its_mode_and_defaults(tmp_path, name, same):
    path = f"deepspeed.ops.sparse_attention:{name}SparsityConfig"
    beside = {"sparse_config_cls": path, "sparse_attention": {"num_heads": 4}}
    inside = {"sparse_attention": {"_target_": path.replace(":", ".")}}
    configs = enumerate((beside, inside, same))
    assert len({picture_of(tmp_path / str(n), json.dumps(config)) for n, config in configs}) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"sparse_config_cls": "own:Mine", "sparse_attention": {}}', "Mine and no mode"),
        ('{"sparse_attention": {"num_random_blocks": 1}}', "set sparse_attention.mode"),
        ('{"c": "DenseSparsityConfig", "sparse_attention": {"mode": "fixed"}}', "but the mode"),
        ('{"sparse_attention": {} /* and', "cut short"),
        pytest.param("{}" + " " * 2**22, "over 4 MiB", id="large"),
        ('{"fp16": {}}', "no sparse_attention section"),
        ('{"sparse_attention": {"mode": "fi', "cut short"),
        ('{"sparse_attention": {"mode": "odd"}}', "sparse_attention.mode=odd: should be 'dense'"),
        ('{"sparse_attention": {"num_local": 3}}', "unknown key sparse_attention.num_local"),
        ('{"sparse_attention": {"num_global_blocks": 3}}', "should divide num_local_blocks"),
        ('{"sparse_attention": {"block": 8, "block": 16}}', "the key block twice"),
    ],
)
def test_a_bad_config_gets_its_cause(tmp_path, text, cause):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        DeepSpeed(path=str(tmp_path / "ds.json"), seed=0).mask((64, 64), (16, 16))
