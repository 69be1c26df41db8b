"""What one launch of a patch kernel has to do, and the resources that its code needs."""

import dataclasses
import enum
import functools
import math

from jax_na._core.device import Card
from jax_na._neighborhood.window import AnyAxis, Groups

# These mirror csrc/neighborhood/patch/plan.h. The handlers refuse a plan that exceeds them.
KERNEL_DIMS = (32, 64, 128)
MAX_JOB_LENGTH = 128
MAX_SLAB_EXTENT = 511
MAX_LISTED_SLABS = 32
MAX_LISTED_VISITS = 128
JOB_STATE_BYTES = 3584
SLAB_TOKENS_PER_WARP = 16

Triple = tuple[int, ...]


class Pass(enum.Enum):
    FORWARD = "forward"
    QUERY_GRADIENT = "query"
    TABLE_GRADIENT = "table"  # computes the query's gradient too
    KEY_GRADIENT = "key"


@dataclasses.dataclass(frozen=True)
class Problem:
    kind: Pass
    axes: tuple[AnyAxis, ...]  # three
    batch: int
    heads: int
    kv_heads: int
    kernel_dim: int
    has_table: bool
    card: Card

    @property
    def rows_are_keys(self) -> bool:
        return self.kind is Pass.KEY_GRADIENT

    @property
    def row_heads(self) -> int:
        return self.kv_heads if self.rows_are_keys else self.heads

    @property
    def column_pitch(self) -> int:
        """Bytes of shared memory for one token of a slab."""
        return 4 * self.kernel_dim + 16

    @property
    def row_vectors(self) -> int:
        """Vectors that a row brings: q; or k and v; or q, the output and its gradient."""
        return {Pass.FORWARD: 1, Pass.KEY_GRADIENT: 2}.get(self.kind, 3)

    @property
    def patch_bytes(self) -> int:
        """Shared memory for one warp's rows."""
        return 16 * (2 * self.kernel_dim * self.row_vectors + 16)

    @property
    def summed_step_options(self) -> tuple[int, ...]:
        """The compiled capacities of the table gradient's registers."""
        if self.kind is not Pass.TABLE_GRADIENT:
            return (0,)
        return (8, 16) if self.kernel_dim == 32 else (8,)

    def resident_warps(self, summed_steps: int) -> int:
        """Warps whose registers fit a multiprocessor: `kWarps` of each pass."""
        if self.kind is Pass.TABLE_GRADIENT:
            return 12 if (self.kernel_dim, summed_steps) == (32, 8) else 8
        return {32: 16, 64: 12, 128: 8}[self.kernel_dim]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The free choices of a plan. Any tiling that fits the card gives the right result."""

    patch: Triple  # rows, 16 in all
    patches: Triple  # in a tile; a warp each
    slab: Triple  # columns
    buffers: int
    summed_steps: int = 0
    job_length: int | None = None  # None: chosen to fill the card
    patterns: bool | None = None  # None: used where they are small enough to pay

    @property
    def warps(self) -> int:
        return math.prod(self.patches)

    def staging_bytes(self, problem: Problem) -> int:
        slabs = self.buffers * math.prod(self.slab) * problem.column_pitch
        return slabs + self.warps * problem.patch_bytes

    def resident_blocks(self, problem: Problem) -> int:
        by_memory = problem.card.blocks_that_fit(self.staging_bytes(problem) + JOB_STATE_BYTES)
        return min(by_memory, problem.resident_warps(self.summed_steps) // self.warps)


@functools.lru_cache(maxsize=16)
def row_windows(axis: AnyAxis, rows_are_keys: bool) -> list[Groups]:
    """The columns that each row visits."""
    return [groups.transposed() if rows_are_keys else groups for groups in axis.groups()]
