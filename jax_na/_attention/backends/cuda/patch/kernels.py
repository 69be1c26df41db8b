"""The constants with which a patch kernel is compiled. None depends on an array's shape."""

from jax_na._attention.backends.cuda.patch import problem as limits
from jax_na._attention.backends.cuda.patch import records
from jax_na._attention.backends.cuda.patch.plan import Plan
from jax_na._attention.backends.cuda.patch.problem import Problem
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.backends.cuda.records import ATTENTION
from jax_na._attention.patterns.axes import queries_of_a_key
from jax_na._runtime.cuda.source import Kernel, Prelude

PATCH = ATTENTION.plus(
    records.TileClass,
    records.Job,
    records.CourseTile,
    records.SweepSchedule,
    records.RpbGradientArrays,
    kMaxWarps=limits.MAX_WARPS,
    kMaxBuffers=limits.MAX_BUFFERS,
    kMaxJobLength=limits.MAX_JOB_LENGTH,
    kMaxSlabExtent=limits.MAX_SLAB_EXTENT,
    kMaxListedSlabs=limits.MAX_LISTED_SLABS,
    kSlabTokensPerWarp=limits.SLAB_TOKENS_PER_WARP,
    kStencilFloatsPerStep=limits.STENCIL_FLOATS_PER_STEP,
)


def is_fine(problem: Problem) -> bool:
    return problem.has_rpb and any(queries_of_a_key(x) > 1 for x in problem.axes)


def stencil_kernel(problem: Problem, slot: str) -> Kernel:
    own = PATCH.plus(
        Slot=slot if problem.bakes_slots else "void",
        kFine=is_fine(problem),
        kRowsAreKeys=problem.bakes_slots and problem.rows_are_keys,
    )
    return own.kernel("attention/patch/stencils")


def prelude(problem: Problem, plan: Plan, slot: str) -> Prelude:
    """`slot` is the type of the slots' entries, or "void" if there are none."""
    summed_steps, uses_tma = plan.tiling.summed_steps, plan.tiling.uses_tma
    return PATCH.plus(
        Element=problem.element.value,
        kDim=problem.kernel_dim,
        kVector=problem.vector_bytes,
        kRowsAreKeys=problem.rows_are_keys,
        kSummedVector=int(problem.kind in (Pass.FORWARD, Pass.TANGENT)),  # with weights
        kResidentWarps=problem.resident_warps(summed_steps),
        kSummedSteps=summed_steps,
        kMeanKeys=problem.mean_channels > 0,
        # The terms.
        Slot="void" if problem.bakes_slots else slot,
        kBakesSlots=problem.bakes_slots,
        kFine=is_fine(problem),
        kHidesKeys=problem.hides_columns,
        kDrops=problem.has_dropout,
        kCapped=problem.is_capped,
        kAdditional=problem.additional_keys > 0,
        kSized=bool(problem.sized_axes),
        # How the data moves.
        kHalfUnits=problem.has_half_units,
        kStencils=plan.record.stencils > 0,
        kTensorCopies=uses_tma,
        kSweeps=plan.tiling.sweeps,
        kProducer=plan.tiling.producer,
        kMaxListedVisits=plan.tiling.most_listed_visits,
        kJobStateBytes=plan.tiling.job_state_bytes(problem),
        kSources=problem.sources,
        kRowsStayInSharedMemory=problem.rows_stay_in_shared_memory,
        kRowPitch=problem.row_pitch,
        kColumnPitch=problem.column_pitch,
        kSlabPitch=problem.slab_pitch(uses_tma),
        kParkedWords=problem.parked_words,
        kParkedBytes=problem.parked_bytes,
    )
