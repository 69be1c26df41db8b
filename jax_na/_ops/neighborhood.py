"""The public neighborhood attention functions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_na._attention import dropout, engine
from jax_na._attention.patterns.window import Window
from jax_na._attention.placed import attend_placed
from jax_na._ops import neighborhood_arguments as arguments
from jax_na._ops.function_arguments import MaskMod, ScoreMod
from jax_na._ops.grid_arguments import attention_operands
from jax_na._ops.neighborhood_arguments import BoundaryPerAxis, CausalityPerAxis, IntPerAxis
from jax_na._ops.neighborhood_functions import with_functions
from jax_na._ops.neighborhood_lengths import sized_axes, with_nothing_outside
from jax_na._ops.neighborhood_places import checked_places
from jax_na._ops.score_arguments import checked_rate, checked_score
from jax_na._runtime.router import Implementation
from jax_na._transform.operation import Operands

Array = jax.Array


# No return annotation, so that editors infer the whole signature of `attend`.
def _for_rank(name: str, rank: int | None):  # type: ignore[no-untyped-def]  # noqa: ANN202
    def attend(
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        kernel_size: IntPerAxis,
        stride: IntPerAxis = 1,
        dilation: IntPerAxis = 1,
        is_causal: CausalityPerAxis = False,
        scale: ArrayLike | None = None,
        additional_keys: ArrayLike | None = None,
        additional_values: ArrayLike | None = None,
        *,
        rpb: ArrayLike | None = None,
        boundary: BoundaryPerAxis = "shift",
        block_offset: IntPerAxis = 0,
        grid_lengths: ArrayLike | Sequence[Sequence[int]] | None = None,
        query_offset: ArrayLike | Sequence[ArrayLike] | None = None,
        queries_per_key: IntPerAxis | None = None,
        key_mask: ArrayLike | None = None,
        additional_key_mask: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        mask_mod: MaskMod | None = None,
        score_mod: ScoreMod | None = None,
        logits_soft_cap: float | None = None,
        sinks: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        dropout_rng: Array | None = None,
        precision: jax.lax.PrecisionLike = None,
        return_lse: bool = False,
        implementation: Implementation | None = None,
        grid_axis_names: Sequence[Any] | None = None,
    ) -> Any:
        """Attention from each token to a window of its neighbours on a grid of {rank}.

        `kernel_size`, `stride`, `dilation`, `is_causal`, `boundary` and `block_offset` take one
        value, or one for each grid axis. A query with no visible key gets output 0 and log-sum-exp
        `-inf`.

        Args:
          query: `[batch, *grid, heads, dim]`.
          key: `[batch, *grid, kv_heads, dim]`, where `kv_heads` divides `heads`.
          value: `[batch, *grid, kv_heads, value_dim]`.
          kernel_size: Keys in the window. `kernel_size * dilation` must fit the axis, unless that
            is causal or truncated.
          stride: So many consecutive queries share a window. At most `kernel_size`.
          dilation: The distance between a window's keys.
          is_causal: The window ends at the query, or with "block" at the end of its block of
            `stride` queries.
          scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced, or `[heads]`.
          additional_keys: `[batch, n, kv_heads, dim]`, seen by every query, with no bias.
          additional_values: `[batch, n, kv_heads, value_dim]`.
          rpb: Relative position bias `[heads, *(2 * kernel_size - 1)]`, indexed along each axis by
            `(key - query) // dilation + kernel_size - 1`.
          boundary: At a border, a window moves inwards ("shift", as in NATTEN), loses the keys
            outside the grid ("truncate"), or continues at the other end ("circular").
          block_offset: Blocks of `stride` queries start at `-block_offset`. Below `stride`.
          grid_lengths: Integers `[batch, axes]`, which may be traced. Each item lies in the leading
            corner of the keys' grid, and gets the result that it would get alone. A window that
            is longer than the item is cut to it. Tokens outside may hold anything, and get zeros.
          query_offset: The queries are a block of the keys' grid that starts here, and the result
            is that block of the whole call's. One integer, or one for each axis. On a causal axis
            it may be traced, and `[batch]`; later keys may then hold anything, and positions
            outside the grid hold no key. With a stride, the queries must then be whole blocks, and
            an offset inside a block gives NaN.
          queries_per_key: The queries' grid is so many times the keys', and query `p` takes the
            window and the rpb's entries of position `p // queries_per_key`. One integer, or one for
            each axis. A `query_offset` then counts queries.
          key_mask: bool `[batch, *grid]`, on the keys' grid. False hides a token from every
            query.
          additional_key_mask: bool `[batch, n]`. False hides an additional key.
          mask: bool, broadcastable to `[batch, *grid, heads, *kernel_size]`. False hides one slot
            of one query's window.
          bias: Added to the logits, and shaped like `mask`.
          mask_mod: `mask_mod(b, h, q, k)` is False for the keys of its window that query `q` of
            batch item `b` and head `h` may not see. `q` and `k` are tuples with an int32 coordinate
            for each axis, and `q` includes `query_offset`.
          score_mod: `score_mod(s, b, h, q, k)` replaces the float32 logit `s`, after the cap and
            the biases. The float arrays that it closes over get gradients.
          logits_soft_cap: Bounds each scaled product `s` as `cap * tanh(s / cap)`, before any bias.
          sinks: `[heads]`. One more logit in each softmax, with no value. It is the log-sum-exp of
            a query with no visible key.
          dropout_rate: The share of attention weights to drop. Not traced.
          dropout_rng: A `jax.random` key. Every route drops the same weights for the same key.
          precision: As in `jnp.dot`.
          return_lse: Also return the float32 log-sum-exp `[batch, *grid, heads]`.
          implementation: "fused", "cudnn", "xla", or None for the fastest that accepts the call.
          grid_axis_names: Only inside `shard_map`: for each grid axis, the mesh axis or axes that
            split it, or None. Windows then reach into the neighbouring shards.

        Returns:
          `[batch, *grid, heads, value_dim]`, and the log-sum-exp if asked for.

        Raises:
          ValueError, TypeError: An argument is wrong.
          NotImplementedError: The named implementation cannot take this call.
        """
        additional = additional_keys, additional_values, additional_key_mask
        is_placed = query_offset is not None or queries_per_key is not None
        operands = attention_operands(query, key, value, *additional, rank, is_placed)
        keys, heads = operands["key"].shape[1:-2], operands["query"].shape[-2]
        mesh_axes = arguments.mesh_axes(grid_axis_names, len(keys))
        grid = [n * jax.lax.axis_size(names) for n, names in zip(keys, mesh_axes, strict=True)]
        window = kernel_size, stride, dilation, is_causal, boundary, block_offset
        axes = arguments.window_axes(grid, *window)
        places = checked_places(operands, axes, mesh_axes, query_offset, queries_per_key)
        if grid_lengths is not None:
            batch = operands["query"].shape[0]
            axes, lengths = sized_axes(grid_lengths, batch, axes, mesh_axes, places)
            operands |= {"grid_lengths": lengths} if any(x.is_sized for x in axes) else {}
        operands |= arguments.masks_and_bias(operands, axes, key_mask, mask, bias)
        if rpb is not None:
            operands["rpb"] = arguments.checked_rpb(rpb, heads, axes)
        functions, operands = with_functions(operands, axes, mesh_axes, places, mask_mod, score_mod)
        rate = checked_rate("dropout_rate", dropout_rate)
        draw_seeds = functools.partial(dropout.draw_seeds, dropout_rng) if rate else None
        score, operands = checked_score(
            operands,
            scale,
            precision,
            rate,
            soft_cap=logits_soft_cap,
            sinks=sinks,
            functions=functions,
        )

        def in_window(window: Window, operands: Operands) -> Any:
            return engine.attend(name, window, score, operands, bool(return_lse), implementation)

        given = in_window, axes, mesh_axes, places, draw_seeds, bool(functions.arguments)
        placed = functools.partial(attend_placed, *given)
        out, lse = with_nothing_outside(placed, operands, places, mesh_axes)
        return (out, lse) if return_lse else out

    attend.__name__ = attend.__qualname__ = name
    attend.__module__ = "jax_na"
    axes = {None: "1 to 3 axes", 1: "1 axis"}.get(rank, f"{rank} axes")
    attend.__doc__ = (attend.__doc__ or "").replace("{rank}", axes)
    return attend


neighborhood_attention = _for_rank("neighborhood_attention", None)
na1d = _for_rank("na1d", 1)
na2d = _for_rank("na2d", 2)
na3d = _for_rank("na3d", 3)


def packed_neighborhood_attention(
    qkv: ArrayLike,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: CausalityPerAxis = False,
    scale: ArrayLike | None = None,
    additional_keys: ArrayLike | None = None,
    additional_values: ArrayLike | None = None,
    *,
    num_kv_heads: int | None = None,
    **options: Any,
) -> Any:
    """`neighborhood_attention` on a query, key and value that one projection has made.

    The kernels read `qkv` in place and write its gradient as one array, which saves the copies that
    slicing it would cost.

    Args:
      qkv: `[batch, *grid, heads + 2 * num_kv_heads, dim]`: all query heads, then the key heads,
        then the value heads.
      num_kv_heads: The number of key heads, and of value heads. By default each has a third.
      options: Like the other arguments and the result, as in `neighborhood_attention`.
    """
    window = kernel_size, stride, dilation, is_causal
    parts: Any = arguments.unpack(qkv, num_kv_heads)
    return neighborhood_attention(
        *parts, *window, scale, additional_keys, additional_values, **options
    )
