"""The public neighborhood attention functions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._core import router
from jax_na._core.arguments import checked_precision, scale_or_default
from jax_na._core.execution import execute
from jax_na._core.operation import Operands, Split
from jax_na._core.router import Implementation
from jax_na._core.scale import scale_as_operand
from jax_na._core.symbolic import with_known_batch
from jax_na._neighborhood import arguments, as_dense, dropout, fused
from jax_na._neighborhood.arguments import BoolPerAxis, BoundaryPerAxis, IntPerAxis
from jax_na._neighborhood.choice import present_machine
from jax_na._neighborhood.circles import unwrap_whole_circles
from jax_na._neighborhood.operation import Neighborhood, describe, grid_label
from jax_na._neighborhood.window import Axis, three_axes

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
        is_causal: BoolPerAxis = False,
        scale: ArrayLike | None = None,
        additional_keys: ArrayLike | None = None,
        additional_values: ArrayLike | None = None,
        *,
        rpb: ArrayLike | None = None,
        boundary: BoundaryPerAxis = "shift",
        key_mask: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        dropout_rng: Array | None = None,
        precision: jax.lax.PrecisionLike = None,
        return_lse: bool = False,
        implementation: Implementation | None = None,
        grid_axis_names: Sequence[Any] | None = None,
    ) -> Any:
        """Attention from each token to a window of its neighbours on a grid of {rank}.

        `kernel_size`, `stride`, `dilation`, `is_causal` and `boundary` take one value, or one for
        each grid axis. A query with no visible key gets output 0 and log-sum-exp `-inf`.

        Args:
          query: `[batch, *grid, heads, dim]`.
          key: `[batch, *grid, kv_heads, dim]`, where `kv_heads` divides `heads`.
          value: `[batch, *grid, kv_heads, value_dim]`.
          kernel_size: Keys in the window. `kernel_size * dilation` must fit the axis.
          stride: So many consecutive queries share a window. At most `kernel_size`.
          dilation: The distance between a window's keys.
          is_causal: The window ends at the query.
          scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced.
          additional_keys: `[batch, n, kv_heads, dim]`, seen by every query, with no bias.
          additional_values: `[batch, n, kv_heads, value_dim]`.
          rpb: Relative position bias `[heads, *(2 * kernel_size - 1)]`, indexed along each axis by
            `(key - query) // dilation + kernel_size - 1`.
          boundary: At a border, a window moves inwards ("shift", as in NATTEN), loses the keys
            outside the grid ("truncate"), or continues at the other end ("circular").
          key_mask: bool `[batch, *grid]`. False hides a token from every query.
          mask: bool, broadcastable to `[batch, *grid, heads, *kernel_size]`. False hides one slot
            of one query's window.
          bias: Added to the logits, and shaped like `mask`.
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
        operands = arguments.attention_operands(
            query, key, value, additional_keys, additional_values, rank
        )
        _, *grid, heads, dim = operands["query"].shape
        mesh_axes = arguments.mesh_axes(grid_axis_names, len(grid))
        grid = [
            size * jax.lax.axis_size(names) for size, names in zip(grid, mesh_axes, strict=True)
        ]
        axes = arguments.window_axes(grid, kernel_size, stride, dilation, is_causal, boundary)
        operands |= arguments.masks_and_bias(operands["query"], axes, key_mask, mask, bias)
        if rpb is not None:
            operands["rpb"] = arguments.position_table(rpb, heads, axes)
        if rate := dropout.checked_rate("dropout_rate", dropout_rate):
            operands |= dropout.draw_seeds(dropout_rng, operands, sum(mesh_axes, ()))
        scale = scale_or_default(scale, dim)
        manual = {
            grid_label(3 - len(grid) + a): names for a, names in enumerate(mesh_axes) if names
        }
        settings = axes, scale, rate, precision, bool(return_lse), implementation, manual
        out, lse = with_known_batch(lambda known: _route(name, known, *settings), operands)
        return (out, lse) if return_lse else out

    attend.__name__ = attend.__qualname__ = name
    attend.__module__ = "jax_na"
    axes = {None: "1 to 3 axes", 1: "1 axis"}.get(rank, f"{rank} axes")
    attend.__doc__ = (attend.__doc__ or "").replace("{rank}", axes)
    return attend


def _route(
    name: str,
    operands: Operands,
    window: tuple[Axis, ...],
    scale: float | Array,
    dropout_rate: float,
    precision: Any,
    with_lse: bool,
    implementation: Implementation | None,
    manual: Split,
) -> tuple[Array, Array | None]:
    precision = checked_precision(precision)
    operands = router.jittered(operands)
    query, axes = operands["query"], three_axes(window)
    routes: dict[Implementation, router.WhyNot] = {
        "fused": lambda: fused.why_not(operands),
        "cudnn": lambda: (
            "cuDNN needs the whole grid" if manual else as_dense.why_not(operands, axes)
        ),
        "xla": lambda: None,
    }
    if as_dense.beats_fused(operands, axes):
        routes = {"cudnn": routes["cudnn"], **routes}
    decision = router.choose_route(name, query, describe(window, operands), routes, implementation)
    if query.size == 0:
        out = jnp.zeros((*query.shape[:-1], operands["value"].shape[-1]), query.dtype)
        return out, jnp.zeros(query.shape[:-1], jnp.float32)

    if decision.route != "xla" and "rpb" in operands:
        operands = operands | {"rpb": operands["rpb"].astype(jnp.float32)}
    if decision.route != "xla" and operands.get("bias", query).dtype != query.dtype:
        operands = operands | {"bias": operands["bias"].astype(jnp.float32)}
    if decision.route == "fused":
        operands, axes = unwrap_whole_circles(operands, axes)
    operands, constant = scale_as_operand(operands, scale, decision.route)
    operation = Neighborhood(
        decision.route,
        decision.named,
        constant,
        precision,
        axes,
        len(window),
        present_machine(precision),
        dropout_rate,
    )
    return execute(operation, operands, with_lse, manual)


neighborhood_attention = _for_rank("neighborhood_attention", None)
na1d = _for_rank("na1d", 1)
na2d = _for_rank("na2d", 2)
na3d = _for_rank("na3d", 3)
