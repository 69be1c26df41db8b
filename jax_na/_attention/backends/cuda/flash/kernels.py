"""Writes the text of a flash kernel: its argument, its constants and its terms."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_na._attention.backends.cuda.flash import blocks, records, rpb, schedule
from jax_na._attention.backends.cuda.flash.blocks import Block
from jax_na._attention.backends.cuda.flash.records import Term
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.records import ATTENTION, Inputs
from jax_na._attention.patterns.axes import wraps
from jax_na._runtime.cuda.records import Record
from jax_na._runtime.cuda.source import Kernel, Prelude

_FLASH = ATTENTION.plus(
    records.BiasMatrix,
    records.BiasGradient,
    records.ValueArray,
    rpb.RpbPlan,
    kMaxShifts=rpb.MOST_SHIFTS,
    kNoSquare=rpb.NO_SQUARE,
    kBarrierBytes=records.BARRIER_BYTES,
    # A launch may set these.
    kIsStep=False,
    kHasOccupancy=False,
    kAlignsBoxes=False,
    kSpares=False,
    kIsPersistent=False,
    kBackwards=False,
    kFindsHeavyKeys=False,
)


def call_record(
    arrays_read: records.Sources,
    terms: Sequence[Term],
    arrays: Record,
    tiles: records.Schedule,
    inputs: Inputs,
) -> Record:
    fields = {name: x for term in terms for name, x in term.arguments.items()}
    of_terms = records.record_of("TermArguments", count=len(terms), **fields)
    return records.record_of(
        "Call", sources=arrays_read, terms=of_terms, arrays=arrays, schedule=tiles, inputs=inputs
    )


def prelude(
    problem: Problem, block: Block, call: type[Record], constants: Mapping[str, Any]
) -> Prelude:
    is_hopper = blocks.uses_wgmma(problem)
    has_short_stages = block.groups > 2 or problem.functions.list or "kIsStep" in constants
    return _FLASH.plus(
        call,
        Element=problem.element.value,
        StoredElement=problem.element.value,
        kDim=problem.kernel_dim,
        kValueDim=problem.value_dim,
        kCapped=problem.is_capped,
        kBiasPitch=blocks.bias_pitch(problem),
        # The pass.
        kRowsAreKeys=problem.rows_are_keys,
        kSumsBias=problem.kind is Pass.BIAS_GRADIENT,
        kRowArrays=blocks.row_arrays(problem),
        kColumnArrays=problem.column_arrays * problem.sources,
        kSummedArray=int(problem.kind is not Pass.QUERY_GRADIENT),  # with weights
        kOnesBytes=blocks.bytes_of_ones(problem, block),
        # The schedule.
        kFirstAxis=problem.first_axis,
        kWindows=schedule.has_windows(problem),
        kSized=bool(problem.sized_axes),
        kRanges=problem.has_ranges,
        kDilated=any(axis.dilation > 1 for axis in problem.axes),
        kWraps=any(map(wraps, problem.axes)),
        kAdditional=problem.additional_keys > 0,
        # The block.
        kHopper=is_hopper,
        kTileRows=block.rows,
        kColumns=block.columns,
        kItems=block.items,
        kWidth=min(block.width or block.columns, block.columns),
        kStrips=block.strips,
        kSlices=block.slices,
        kRowsInRegisters=block.rows_in_registers,
        kOverlaps=block.overlaps,
        kRunsOn=block.runs_on,
        kFormsDq=block.forms_dq,
        kResident=block.resident,
        kSharedBudget=problem.card.shared_bytes_for(block.resident),
        kMostStages=(6 if has_short_stages else 4) if is_hopper else 3,
    ).plus(**constants)


def kernel_of_boxes(problem: Problem, name: str) -> Kernel:
    """Returns one of the two kernels around a key pass that forms dQ."""
    own = ATTENTION.plus(records.QuerySums, Element=problem.element.value, kDim=problem.kernel_dim)
    return own.kernel(f"attention/flash/{name}")


def pass_kernel(problem: Problem, before: Prelude, terms: Sequence[Term]) -> Kernel:
    headers = dict.fromkeys(("term", *(term.header for term in terms)))
    text = "".join(f'#include "attention/terms/{name}.cuh"\n' for name in headers)
    types = ", ".join(term.type for term in terms)
    functions = "".join(term.text for term in terms)
    text += f"namespace {records.NAMESPACE} {{\n{functions}using Terms = TermList<{types}>;\n}}\n"
    card = "sm90" if blocks.uses_wgmma(problem) else "sm80"
    text += f'#include "attention/flash/{card}/pipeline.cuh"\n'
    return before.kernel(f"attention/flash/{problem.kind.name.lower()}", text)
