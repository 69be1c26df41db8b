"""A backward whose key pass forms dQ too. csrc/attention/flash/sm90/query_sums.cuh explains it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.flash import blocks, kernels, records, schedule
from jax_na._attention.backends.cuda.flash.blocks import Block
from jax_na._attention.backends.cuda.flash.call import FlashCall
from jax_na._attention.backends.cuda.flash.plan import Plan, plans_for
from jax_na._attention.backends.cuda.flash.records import GROUP_ROWS
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.records import KeyGradientArrays
from jax_na._attention.native.launcher import Given
from jax_na._attention.patterns.axes import row_windows, spans, wraps
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_BLOCK = Block(forms_dq=True)
# From this many keys for the mean query, the saved products outweigh two more kernels and the
# float32 sums.
LEAST_KEYS = 2000
_STAGES_FOR_EACH_WAIT = 4


def suits(problem: Problem) -> bool:
    """Whether the key pass can form dQ: the tiles that visit a box must be consecutive, and known
    while tracing.

    Only a query pass sums the slopes of a soft cap or a function, which dQ's correction needs.
    Narrower heads gain nothing, because their key pass would lose a warpgroup.
    """
    axis = problem.axes[2]
    has_terms = (
        problem.needs_flash or problem.hides_keys or problem.has_rpb or problem.needs_patches
    )
    if has_terms or problem.is_capped or problem.additional_keys or axis.dilation > 1:
        return False
    if not blocks.uses_wgmma(problem) or blocks.dim_class(problem) != 128:
        return False
    if problem.first_axis < 2 or wraps(axis) or problem.sized_axes:
        return False
    return all((x.end > x.start).all() for keys in (False, True) for x in row_windows(axis, keys))


@functools.lru_cache(maxsize=256)
def choose_one_pass(problem: Problem, is_forced: bool) -> Plan | None:
    """Takes the problem of the query pass. Returns None unless one pass beats the two."""
    if not suits(problem):
        return None
    of_keys = dataclasses.replace(problem, kind=Pass.KEY_GRADIENT)
    (plan,) = plans_for(of_keys, _BLOCK)
    processors, rows = problem.card.processors, of_keys.batch * of_keys.row_heads
    # The tiles of a head start one after another, and the longest of a causal band end last.
    waits = min(processors / schedule.heads_forming_dq(of_keys), plan.extents.tiles)
    stages = problem.batch * problem.copies * problem.heads * plan.extents.visits / processors
    fills_card = rows * plan.extents.tiles >= 0.9 * processors * (1 + schedule.is_causal(problem))
    keys = spans(problem.axes[2], False, 1).total / problem.lengths()[0]
    pays = keys >= LEAST_KEYS and fills_card and stages >= _STAGES_FOR_EACH_WAIT * waits
    return plan if pays or is_forced else None


class OnePassCall(FlashCall):
    def backward(self, given: Given, heavy_keys: Array) -> Operands:
        """If the inputs are packed, "query" has the gradient of the whole array."""
        call, problem, launcher, heads = self.call, self.problem, self.launcher, self.heads
        inputs, of_queries = self.inputs(given), self.query_gradient_arrays(given, ())
        found = {"query": of_queries.d_query.data}
        if not launcher.is_packed:
            found |= {"key": call.write(self.given.key), "value": call.write(self.given.value)}
        arrays = KeyGradientArrays(
            of_queries.d_out,
            of_queries.statistics,
            *self.key_gradients_at(found.get("key", found["query"]), found.get("value")),
        )
        keys, queries = problem.lengths()
        boxes = -(-queries // GROUP_ROWS)
        count = launcher.batch * heads.heads * boxes
        counters = call.workspace(Shape((count + 1,), jnp.uint32), zeroed=True)
        windows = schedule.windows(dataclasses.replace(problem, kind=Pass.QUERY_GRADIENT))
        self.query_sums = records.QuerySums(
            call.workspace(Shape((count, GROUP_ROWS, problem.kernel_dim + 1), jnp.float32)),
            next_tiles=counters and counters + 4,
            tickets=counters,
            heavy_keys=call.read(heavy_keys, jnp.float32, self.query_rows),
            windows=call.read(None if windows is None else windows[-queries:], jnp.int32),
            batch=problem.batch,
            queries=queries,
            keys=keys,
            boxes=boxes,
        )
        arguments = count, inputs, of_queries, self.query_sums
        call.launch(kernels.kernel_of_boxes(problem, "query_statistics"), *arguments)
        self.launch(inputs, arrays, kWantsKeys=True, kWantsValues=True)
        call.launch(kernels.kernel_of_boxes(problem, "query_results"), *arguments)
        self.run()
        return {name: self.result(address) for name, address in found.items() if address}
