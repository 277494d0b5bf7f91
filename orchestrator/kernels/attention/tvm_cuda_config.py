"""The constants of Hopper's attention, and how they share out a multiprocessor."""

import dataclasses
from dataclasses import dataclass

from orchestrator.kernels.attention.arguments import ScoreOptions
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.pipeline import Pipeline
from orchestrator.kernels.common.space import ceil_div

TASK_STAGES = 2
_PRODUCER_REGISTERS = 40, 32, 24  # With the fewest it spills a little, which costs next to nothing.
_FEWEST_TILES, _ENOUGH_TILES = 4, 5


@dataclass(frozen=True)
class Config:
    """`fitted` chooses those that have defaults."""

    part: str
    head_dim: int
    run: int  # So many columns of a visit are neighbours.
    options: ScoreOptions
    tile_rows: int
    tile_cols: int
    tiles: int  # In the ring, of the two visited matrices together.
    own_stages: int = 1
    min_blocks: int = 1
    producer_registers: int = _PRODUCER_REGISTERS[-1]
    rounds_weights: bool = False  # dS is made from the 16-bit P, which frees the scores' registers.

    @property
    def consumers(self) -> int:
        return self.tile_rows // 64

    @property
    def visited(self) -> tuple[str, str]:
        return ("Q", "dO") if self.part == "dkv" else ("K", "V")

    @property
    def owned(self) -> int:
        """How many operands a job has its own rows of."""
        return 1 if self.part == "attention" else 2

    @property
    def uses_tma(self) -> bool:
        """A box must be whole turns of the swizzle, which has eight lines."""
        return self.run >= 8

    @property
    def pieces(self) -> int:
        """Of 16 bytes, in a row of Q, K or V."""
        return self.head_dim // 8

    @property
    def panels(self) -> int:
        return ceil_div(self.head_dim, 64)

    @property
    def squares(self) -> int:
        return ceil_div(self.head_dim, 16)

    @property
    def tile_size(self) -> int:
        """The pieces of one step's keys, or of its values."""
        return self.panels * self.tile_cols * 8

    @property
    def rows_size(self) -> int:
        """The pieces of one of a job's own operands."""
        return self.panels * self.tile_rows * 8

    @property
    def shared_sizes(self) -> tuple[int, int, int]:
        """The pieces of the own operands, of the tiles, and of the barriers and statistics."""
        barriers = Pipeline.size(TASK_STAGES + self.own_stages + self.tiles)
        statistics = self.tiles * self.tile_cols // 4 * (self.part == "dkv")
        own = self.own_stages * self.owned * self.rows_size
        return own, self.tiles * self.tile_size, barriers + statistics

    @property
    def moves_registers(self) -> bool:
        """Two warpgroups can each have all that a thread may use."""
        return self.min_blocks * (self.consumers + 1) > 2

    @property
    def consumer_registers(self) -> int:
        """What the producer leaves of the equal shares with which the warpgroups start."""
        warpgroups = self.consumers + 1
        share = hopper.REGISTERS // (128 * self.min_blocks * warpgroups) // 8 * 8
        return min(256, (share * warpgroups - self.producer_registers) // self.consumers // 8 * 8)

    @property
    def has_registers(self) -> bool:
        """For a consumer's sums, its scores and weights, and 24 for the rest."""
        sums, scores, changes = 32 * self.panels, self.tile_cols // 2, self.options.changes_scores
        needs = {
            "attention": sums + (2 + changes) * scores + 8,
            "dq": sums + scores * 5 // 2,
            "dkv": 2 * sums + scores * 5 // 2 + 8 * (not self.rounds_weights),
        }
        needed = needs[self.part] + 24 * (1 + changes)
        return min(needed, 256 if self.tile_cols == 64 else needed) <= self.consumer_registers

    @property
    def has_shared_memory(self) -> bool:
        return self.min_blocks * (16 * sum(self.shared_sizes) + 1024) <= hopper.SHARED_BYTES

    def fitted(self) -> "Config":
        """With as many thread blocks on a multiprocessor as fit, and then up to `tiles`.

        Where not even one has its registers, it spills.
        """
        may_round = self.part == "dkv" and not self.options.changes_scores
        rings = [(2, tiles) for tiles in range(self.tiles, min(self.tiles, _ENOUGH_TILES) - 1, -1)]
        rings += [(1, tiles) for tiles in range(self.tiles, _FEWEST_TILES - 1, -1)]
        configs = [
            dataclasses.replace(
                self,
                min_blocks=blocks,
                rounds_weights=rounds,
                producer_registers=registers,
                own_stages=own_stages,
                tiles=tiles,
            )
            for blocks in (3, 2, 1)
            for rounds in (False, True)[: 1 + may_round]
            for registers in _PRODUCER_REGISTERS
            for own_stages, tiles in rings
        ]
        fitting = [config for config in configs if config.has_shared_memory]
        return next((config for config in fitting if config.has_registers), fitting[-1])
