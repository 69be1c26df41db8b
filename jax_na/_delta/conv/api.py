"""The public convolution functions."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import check_shape, float_array
from jax_na._arrays.dtypes import promoted_dtype
from jax_na._arrays.offsets import checked_offsets
from jax_na._arrays.symbolic import check_known, is_symbolic
from jax_na._delta import packing
from jax_na._delta.batch_invariant import as_float32
from jax_na._delta.conv import cuda, decomposed, operation
from jax_na._delta.conv.step import ConvolutionStep
from jax_na._delta.pool import Paging, checked_paging, step_axes
from jax_na._delta.segments import checked_reach
from jax_na._runtime import device, router
from jax_na._transform.automatic import axes_of, call_partitioned, placed
from jax_na._transform.execution import execute
from jax_na._transform.operation import Operands, among

Array = jax.Array
Activation = Literal["silu", "swish"] | None


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`y[t] = activation(bias + sum(weight[:, j] * x[t - width + 1 + j]))`, for each channel.

    Args:
      x: `[batch, length, channels]`.
      weight: `[channels, width]`. The last tap multiplies the present token.
      bias: `[channels]`.
      activation: "silu", which is also called "swish", or None.
      initial_state: `[sequences, width - 1, channels]`: the inputs before each sequence, oldest
        first; zeros by default.
      cu_seqlens, segment_ids: As in `gated_delta_rule`.

    Returns:
      `y`, shaped like `x`, and the final state in the dtype of `x`.
    """
    x = float_array("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {x.shape}; it must be [batch, length, channels].")
    check_known("x", x.shape)
    batch, length, channels = x.shape
    filters = _filters(channels, weight, bias, activation)
    kept = filters["weight"].shape[1] - 1
    reach = checked_reach(segment_ids, cu_seqlens, x, kept)
    offsets = checked_offsets(cu_seqlens, batch, length)
    shape = packing.sequence_count(offsets, batch), kept, channels
    if initial_state is None:
        initial_state = jnp.zeros(shape, x.dtype)
    initial = float_array("initial_state", initial_state)
    initial = broadcast_checked("initial_state", initial, "[sequences, width - 1, channels]", shape)
    fused, axes = _takes_kernel("causal_conv1d", x, filters), axes_of(x)
    y = _outputs(x, filters, initial, offsets, reach, activation is not None, fused)
    (final,) = call_partitioned(
        decomposed.final_states, [(axes[0], None, axes[2])], x, initial, offsets, reach
    )
    return y, final


def causal_conv1d_step(
    x: ArrayLike,
    weight: ArrayLike,
    pool: ArrayLike,
    slots: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    initial_slots: ArrayLike | None = None,
    has_initial_state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`causal_conv1d` on the next tokens of some sequences. `x` is `[*slots.shape, channels]`.

    `pool` is `[slots, width - 1, channels]`. It and the slots are as in `gated_delta_rule_step`.

    Returns:
      `y`, shaped like `x`, and the pool.
    """
    x, pool = float_array("x", x), float_array("pool", pool)
    if x.ndim != len(axes := step_axes(slots)) + 1:
        raise ValueError(f"x has shape {x.shape}; it must be [{', '.join(axes)}, channels].")
    check_known("x", x.shape)
    filters = _filters(x.shape[-1], weight, bias, activation)
    shape = (*pool.shape[:1], filters["weight"].shape[1] - 1, x.shape[-1])
    check_shape("pool", pool, "[slots, width - 1, channels]", shape)
    own = checked_paging(slots, initial_slots, has_initial_state, x.shape[:-1], pool)
    fused = _takes_kernel("causal_conv1d_step", x, filters)
    is_uniform = x.dtype == pool.dtype == filters["weight"].dtype
    if fused and is_uniform and not is_symbolic(pool.shape[0]):
        options = activation is not None, initial_slots is not None
        kernel = ConvolutionStep("fused", False, device.kernel_card(), *options)
        return _fused_step(kernel, x, filters, pool, own)
    step = functools.partial(_step_in_parts, activates=activation is not None, fused=fused)
    y, updated = call_partitioned(step, (axes_of(x), axes_of(pool)), x, filters, pool, own)
    return y, updated


def _filters(channels: int, weight: Any, bias: Any, activation: Any) -> Operands:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; pass 'silu', 'swish' or None.")
    filters = {"weight": float_array("weight", weight)}
    shape = filters["weight"].shape
    if len(shape) != 2 or shape[0] != channels or shape[1] == 0:
        hint = " It looks transposed." * (shape[::-1][:1] == (channels,) and len(shape) == 2)
        raise ValueError(
            f"weight has shape {shape}; it must be [channels, width], with x's {channels} channels "
            f"and a width of at least 1.{hint}"
        )
    if bias is not None:
        filters["bias"] = float_array("bias", bias)
        check_shape("bias", filters["bias"], "[channels]", (channels,))
    return filters


def _takes_kernel(name: str, x: Array, filters: Operands) -> bool:
    """The step and the whole convolution take the same calls, or their bits could differ."""
    weight = filters["weight"]

    def why_not() -> str | None:
        if reason := device.why_no_kernels(x):
            return reason
        if promoted_dtype(x, weight) != x.dtype:
            return f"the weight's dtype, {weight.dtype}, promotes the result"
        return cuda.why_not(x, weight.shape[1]) if x.size != 0 else "x is empty"

    return router.helper_takes_kernel(name, x, f"width {weight.shape[1]}", why_not)


def _outputs(
    x: Array,
    filters: Operands,
    initial: Array,
    offsets: Array | None,
    reach: Array | None,
    activates: bool,
    fused: bool,
) -> Array:
    is_split = offsets is None and axes_of(x)[1] is not None and x.size
    if not fused and not is_split:
        run = functools.partial(decomposed.outputs, activates=activates)
        given = x, filters, initial, offsets, reach
        (y,) = call_partitioned(lambda *a: (run(*a),), [axes_of(x)], *given)
        return y
    operands = filters | {"state": initial[:, None] if offsets is None else initial[None]}
    if fused:
        operands = {name: as_float32(array) for name, array in operands.items()}
    operands = {"x": x} | operands
    operands |= {} if offsets is None else {"offsets": offsets[None]}
    operands |= {} if reach is None else {"reach": reach}
    route: Any = "fused" if fused else "xla"
    own = operation.Convolution(route, False, device.kernel_card(), activates, offsets is None)
    return placed(execute(own, operands, False)[:1], [axes_of(x)])[0]


@functools.partial(jax.jit, static_argnames=("activates", "fused"))
def _step_in_parts(
    x: Array, filters: Operands, pool: Array, paging: Paging, activates: bool, fused: bool
) -> tuple[Array, Array]:
    options: Any = {"offsets": None, "reach": None, "activates": activates, "fused": fused}
    return decomposed.step(functools.partial(_outputs, **options), x, filters, pool, paging)


def _fused_step(
    step: ConvolutionStep, x: Array, filters: Operands, pool: Array, paging: Paging
) -> tuple[Array, Array]:
    operands = {"x": x, "slots": paging.after.number}
    if x.ndim == 2:
        operands = {name: array[:, None] for name, array in operands.items()}
    operands |= filters | {"pool": pool, "initial_slots": paging.initial.number}
    operands |= {name: as_float32(bias) for name, bias in among(filters, ["bias"]).items()}
    y, updated = execute(step, {name: array[None] for name, array in operands.items()}, True)
    assert updated is not None
    y, updated = placed(
        (y[0] if x.ndim == 3 else y[0, :, 0], updated[0]), (axes_of(x), axes_of(pool))
    )
    return y, updated
