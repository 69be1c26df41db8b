"""The plan that the patch kernels follow. docs/kernels.md defines the terms.

Rows are queries and columns are keys, except in the key pass, where they swap. A field that ends
in `_at` is an offset into the plan's words, or, if it says so, into shared memory.
"""

from collections.abc import Sequence
from typing import Annotated

from jax_na._attention.backends.cuda.records import ExactSums
from jax_na._runtime.cuda.records import (
    Address,
    ConstInts,
    Floats,
    Length,
    Record,
    TensorMap,
    Uint32,
    pointer,
)
from jax_na._runtime.cuda.vectors import Divisor

_NAMESPACE = "jax_na::attention::patch"


class AxisPlan(Record, namespace=_NAMESPACE):
    log_patch: int  # a patch has 2^log_patch rows
    patches: int  # in a tile
    slab: int  # columns
    dilation: int
    # On a fine axis with an rpb: the rows and the columns for each position of the keys.
    row_ratio: Divisor
    column_ratio: Divisor
    is_swept: int  # each patch then counts its slabs from its own first column
    row_step: int  # tokens between neighbouring rows of a dilation group
    column_step: int  # the same for columns
    rpb_step: int  # change of the rpb index from one column to the next
    slot_step: int  # the same for the slots
    period: int  # tokens between a column and itself, once around the axis
    classes_at: int  # TileClass[]
    shapes_at: int  # [footprint extent]: this axis's term of the index into Plan.shapes_at
    kinds: int  # distinct footprints, where there are stencils
    examples_at: int  # (class, slab, patch)[kinds]


class Plan(Record, namespace=_NAMESPACE):
    axis: Annotated[Sequence[AxisPlan], Length(3)]
    batch: int  # of each copy
    heads: int  # of queries
    rows: int  # tokens in one batch item
    columns: int
    seams_move: int  # a circular axis has several slabs
    buffers: int  # slabs in shared memory at once, unless the blocks sweep
    slab_tokens: int
    slab_tokens_at: int  # packed coordinates[slab_tokens, then padding]
    most_slabs: int  # of any tile
    shapes_at: int  # (first step, steps)[footprint shape]
    addresses_at: int  # [step][lane]: two 16-bit ldmatrix offsets from the footprint's corner
    coordinates_at: int  # [step][column]: its packed coordinates in the footprint
    entries_at: int  # [step][column]: its term of the rpb index
    slots_at: int  # the same for the slots
    most_steps: int  # of any footprint
    stencils: int  # for each head; 0 if biases are looked up instead
    heads_have_stencils: int  # their own
    rpb_size: int  # for each head; 0 without an rpb
    line_floats: int  # in which each of a warp's 8 quads adds up the rpb's gradient by diagonal
    additional_chunk: int  # additional keys that are copied at a time; 0 without any
    additional_chunks: int
    tiles: int  # in one batch item
    jobs: int
    jobs_at: int  # Job[jobs]
    # The rest counts bytes of shared memory, which starts with the buffers for slabs. Tangents
    # follow their slab or chunk in the same buffer.
    ring_bytes: int  # with TMA: of each array of vectors, and from one to the next
    slab_bytes: int
    chunk_bytes: int
    rows_at: int  # 16 rows for each warp
    list_at: int  # without TMA a slab's tokens, and in a sweep the job's visits
    additional_at: int  # two buffers for chunks of additional keys
    parked_at: int  # each warp's unfinished rows, in the rpb pass
    cache_bytes: int  # at the very end, for the stencils that a job uses


class TileClass(Record, namespace=_NAMESPACE):
    """Along one axis, the tiles whose rows have the same windows, from the start of the halo."""

    rows: int  # that lie in the grid
    phase: int  # the queries of the first row's key that come before it
    halo: int  # columns
    slabs: int
    lead: int  # first column minus first row, in positions of the keys
    before: int  # the halo's columns outside this range wrap around
    until: int
    tiles: int
    tiles_at: int  # (first row's token, first column's token)[tiles], then any `edges.places`
    windows_at: int  # (first column, end)[row]
    spans_at: int  # (first column, end)[patch]
    kinds_at: int  # [slab][patch]: this axis's term of the stencil's index


class CourseTile(Record, namespace=_NAMESPACE):
    row: int  # the swept axis's term of the first row's token
    column: int  # the same for the start of its first buffer
    row_limit: int  # tokens from that row to the end of the grid or the tile
    first_buffer: int  # of the course
    buffers: int
    visits_at: int  # PackedVisit[slab][warp]


class Course(Record, namespace=_NAMESPACE):
    """The tiles that a block takes along the swept axis, and the lines that they need."""

    tiles: int
    tiles_at: int  # CourseTile[]
    buffers: int
    slabs: int  # of each patch
    kinds: int  # of footprint
    examples_at: int  # (class, slab, patch)[kinds]


class Job(Record, namespace=_NAMESPACE):
    """One block's work for one head: items first, first + stride, ... of [batch, *tiles].

    Past the last item they count from the first again.
    In a sweep, the swept axis counts as one tile, and each of those items stands for a course.
    """

    tile_class: Annotated[Sequence[int], Length(3)]
    first: int
    stride: int
    length: int
    skipped: int  # tiles of its first course
    first_tile: int  # the tiles of earlier classes, in one batch item
    edges: Uint32  # the guard bits of the axes along which its class lies at an item's edge
    course: Course


class Schedule(Record, namespace=_NAMESPACE):
    plan: Plan
    words: ConstInts
    stencils: Floats  # a workspace [heads of the rpb, plan.stencils, plan.most_steps, 16 x 16]
    # For items with lengths of their own: the rows' windows in their tiles' halos, and the tiles'
    # states. Then how many of either an item has.
    item_windows: Annotated[Address | None, pointer("const int2")]
    tile_states: ConstInts
    windows_of_item: Uint32
    states_of_item: Uint32


class SlabSource(Record, namespace=_NAMESPACE):
    """An array of a slab's columns, for TMA.

    Its axes are the channel, the vector, and the three of the grid, along which a step stays in the
    dilation group. The vector's coordinate selects the batch item, the group and the head.
    """

    map: TensorMap
    token_step: Uint32  # vectors
    head_step: Uint32


class RingSchedule(Schedule, namespace=_NAMESPACE):
    copied_cells: int  # of a buffer
    period: Annotated[Sequence[Divisor], Length(3)]
    column_step: Annotated[Sequence[Divisor], Length(3)]
    sources: Annotated[Sequence[SlabSource], Length(4)]


class Sweep(Record, namespace=_NAMESPACE):
    """A line is all of a halo's columns at one place along the swept axis."""

    log_lines: int  # a buffer has 2^log_lines
    line_cells: int  # from one line to the next
    slab_lines: int
    buffers: Divisor
    ring_lines: Divisor
    member_buffers: Divisor | None  # of a tile for each query head, if a key pass has several
    listed_visits: int  # the most that a job has


class SweepSchedule(RingSchedule, namespace=_NAMESPACE):
    sweep: Sweep


class RpbGradientArrays(Record, namespace=_NAMESPACE):
    sums: ExactSums | None
    # If a halo has many slabs, a workspace: the unfinished dQ and any mean key for each of
    # [tokens, heads], and then a RowSummary for each of [heads, tokens].
    partial_d_query: Floats
    d_slots: Floats  # or null: [the jobs of a tile, slots], from zero
    slots: Uint32
