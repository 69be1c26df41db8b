"""What one launch of a patch kernel has to do, and the resources that its code needs."""

import dataclasses
import enum
import math
import operator

from jax_na._core.device import Card
from jax_na._neighborhood.window import AnyAxis, spans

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
    batch: int  # of each copy
    heads: int
    kv_heads: int
    kernel_dim: int
    has_table: bool
    card: Card
    copies: int = 1  # parts of the batch, each with a table of its own

    @property
    def rows_are_keys(self) -> bool:
        return self.kind is Pass.KEY_GRADIENT

    @property
    def row_heads(self) -> int:
        """Over all copies."""
        return self.copies * (self.kv_heads if self.rows_are_keys else self.heads)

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
    def parked_bytes(self) -> int:
        """Shared memory for one warp's unfinished dQ, if the table pass has several slabs."""
        return 16 * 4 * self.kernel_dim if self.kind is Pass.TABLE_GRADIENT else 0

    @property
    def summed_step_options(self) -> tuple[int, ...]:
        """The compiled capacities of the table gradient's registers."""
        if self.kind is not Pass.TABLE_GRADIENT:
            return (0,)
        return {32: (8, 16), 64: (12,), 128: (8,)}[self.kernel_dim]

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

    @property
    def most_listed_slabs(self) -> int:
        """With more slabs to a halo than this, a block cannot use patterns."""
        return min(MAX_LISTED_SLABS, MAX_LISTED_VISITS // self.warps)

    def halo(self, problem: Problem) -> Triple:
        sizes = zip(problem.axes, self.patch, self.patches, strict=True)
        return tuple(spans(axis, problem.rows_are_keys, p * n).widest for axis, p, n in sizes)

    def shared_bytes(self, problem: Problem) -> int:
        """One block's shared memory: `Layout` in staging.cuh, and the job's state."""
        tokens = math.prod(self.slab)
        listed = -(-tokens // SLAB_TOKENS_PER_WARP) * SLAB_TOKENS_PER_WARP
        each_warp = problem.patch_bytes
        if self.summed_steps and any(map(operator.lt, self.slab, self.halo(problem))):
            each_warp += problem.parked_bytes
        slabs = self.buffers * tokens * problem.column_pitch + 8 * listed
        return JOB_STATE_BYTES + slabs + self.warps * each_warp

    def resident_blocks(self, problem: Problem) -> int:
        by_memory = problem.card.blocks_that_fit(self.shared_bytes(problem))
        return min(by_memory, problem.resident_warps(self.summed_steps) // self.warps)
