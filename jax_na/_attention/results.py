"""The results of attention's forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype

Array = jax.Array


class Results(NamedTuple):
    """The forward pass's results, in the order of `RESULTS`.

    Any but the first may be None or empty.

    Each remainder is what rounding took from a result. The backward starts from `out . d_out`, and
    values with a common part make that product far larger than the gradients. And beside a huge
    logit, the log-sum-exp in float32 has no digits left for the sum of the weights.
    """

    out: Array
    lse: Any = None
    lse_remainder: Any = None
    remainder: Any = None
    heavy_keys: Any = None  # for each query, one more than the index of a key with a large weight

    def rounded(self, dtype: Any) -> Self:
        """Rounds a wide output to `dtype`, and keeps the remainder."""
        out = self.out
        # XLA may drop a cast to 16 bits and back, but it keeps this.
        kept = jax.lax.reduce_precision(out, jnp.finfo(out.dtype).nexp, jnp.finfo(dtype).nmant)
        return self._replace(out=out.astype(dtype), remainder=(out - kept).astype(dtype))

    def widened(self) -> "Results":
        """Returns the output in float32 or wider, the log-sum-exp, and the latter's remainder."""
        out = self.out.astype(compute_dtype(self.out))
        out += self.remainder.astype(out.dtype) if _is_given(self.remainder) else 0
        rest = self.lse_remainder if _is_given(self.lse_remainder) else jnp.zeros_like(self.lse)
        return Results(out, self.lse, rest)

    def with_vectors(self, change: Callable[[Array], Array]) -> Self:
        """Applies `change` to the output, and to its remainder if there is one."""
        remainder = change(self.remainder) if _is_given(self.remainder) else None
        return self._replace(out=change(self.out), remainder=remainder)

    def with_scalars(self, change: Callable[[Array], Array]) -> Self:
        """Applies `change` to the results that have one number for each query."""
        own = {name: getattr(self, name) for name in ("lse", "lse_remainder", "heavy_keys")}
        changed: Any = {name: change(x) if _is_given(x) else None for name, x in own.items()}
        return self._replace(**changed)


def _is_given(x: Array | None) -> bool:
    return x is not None and bool(x.size)
