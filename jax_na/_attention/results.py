"""The results of attention's forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype

Array = jax.Array


class Results(NamedTuple):
    """In the order of `RESULTS`. One that was not asked for may be None or empty.

    The backward starts from `out . d_out`. Values with a common part make that product far larger
    than the gradients, so it also takes the remainder: what rounding to 16 bits took from `out`.
    """

    out: Array
    lse: Any = None
    remainder: Any = None

    @classmethod
    def rounded(cls, out: Array, lse: Array, dtype: Any) -> Self:
        """Rounds a wide output to `dtype`, and keeps the remainder."""
        # XLA may drop a cast to 16 bits and back, but it keeps this.
        kept = jax.lax.reduce_precision(out, jnp.finfo(out.dtype).nexp, jnp.finfo(dtype).nmant)
        return cls(out.astype(dtype), lse, (out - kept).astype(dtype))

    def unrounded(self) -> tuple[Array, Array]:
        """Returns the output in float32 or wider, and the log-sum-exp."""
        out = self.out.astype(compute_dtype(self.out))
        return out + self.remainder.astype(out.dtype) if self._has_remainder else out, self.lse

    def with_vectors(self, change: Callable[[Array], Array]) -> Self:
        """Applies `change` to the output, and to the remainder if there is one."""
        remainder = change(self.remainder) if self._has_remainder else None
        return self._replace(out=change(self.out), remainder=remainder)

    @property
    def _has_remainder(self) -> bool:
        return self.remainder is not None and bool(self.remainder.size)
