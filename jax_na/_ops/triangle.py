"""The public triangle attention function."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import broadcast_if_shared, broadcast_together
from jax_na._arrays.checks import bool_array, float_array
from jax_na._arrays.dtypes import promoted_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._attention import engine
from jax_na._attention.patterns.rows import Rows
from jax_na._ops.score_arguments import checked_score
from jax_na._runtime.router import Implementation
from jax_na._transform.operation import Operands

_SHARED = {"bias": (0, 2), "mask": (0,)}  # the axes of the batch and the heads


def triangle_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attention within each row of a pair array, with one bias for all rows, as in AlphaFold.

    A row whose keys are all masked gives the mean of its values, and sends gradient to them alone.
    Other masked keys and values may hold anything.

    Args:
      query, key: `[batch, rows, tokens, heads, dim]`. `rows` may be any slice of the pair array.
      value: `[batch, rows, tokens, heads, value_dim]`.
      bias: `[batch, 1, heads, tokens, tokens]`, by query and then by key. It is not scaled.
      mask: bool `[batch, rows, tokens]`. True keeps a key.
      scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced, or `[heads]`.
      precision: As in `jnp.dot`.
      implementation: "fused", "cudnn", "xla", or None for the fastest that accepts the call.

    Returns:
      `[batch, rows, tokens, heads, value_dim]`.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The named implementation cannot take this call.
    """
    score, operands = checked_score(_operands(query, key, value, bias, mask), scale, precision)
    return engine.attend("triangle_attention", Rows(), score, operands, False, implementation)[0]


def _operands(query: Any, key: Any, value: Any, bias: Any, mask: Any) -> Operands:
    given = {"query": query, "key": key, "value": value}
    vectors = {name: float_array(name, x) for name, x in given.items()}
    vectors = broadcast_together(broadcast_together(vectors, 0), -2)
    dtype, shape = promoted_dtype(*vectors.values()), vectors["query"].shape
    if len(shape) != 5 or shape[-1] == 0:
        raise ValueError(f"query has shape {shape}; it must be [batch, rows, tokens, heads, dim].")
    check_known("query", shape)
    operands = {name: x.astype(dtype) for name, x in vectors.items()}
    operands["bias"] = float_array("bias", bias)
    if mask is not None:
        operands["mask"] = bool_array("mask", mask)
    batch, _, tokens, heads, _ = shape
    expected = {
        "key": ("[batch, rows, tokens, heads, dim]", shape),
        "value": (
            "[batch, rows, tokens, heads, value_dim]",
            shape[:4] + vectors["value"].shape[-1:],
        ),
        "bias": ("[batch, 1, heads, tokens, tokens]", (batch, 1, heads, tokens, tokens)),
        "mask": ("[batch, rows, tokens]", shape[:3]),
    }
    for name in filter(operands.__contains__, expected):
        axes, wanted = expected[name]
        operands[name] = broadcast_if_shared(operands[name], wanted, _SHARED.get(name, ()))
        if operands[name].shape != wanted:
            hint = " All rows share the bias, so do not expand or slice it." * (name == "bias")
            raise ValueError(
                f"{name} has shape {operands[name].shape} and query has shape {shape}; {name} must "
                f"be {axes}, here {wanted}.{hint}"
            )
    return {"key_mask" if name == "mask" else name: x for name, x in operands.items()}
