"""The two products of the decomposed route, which on a GPU take wide 16-bit heads in 16 bits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import needs_exact_float32
from jax_na._runtime import device

Array = jax.Array
Product = Callable[[Array, Array], Array]


# Up to this head size, reading the logits takes most of the time, and a cast would add to that.
_WIDEST_IN_FLOAT32 = 128


class Products(NamedTuple):
    """Factors and results are float32 either way, so gradients add up in that."""

    query: Array  # as it was given
    precision: Any

    def of_vectors(self, subscripts: str, query: Array, key: Array) -> Array:
        """The query's gradient stays wide, because what the keys have in common multiplies the
        rounding of the logits' gradients.
        """
        return self._product(subscripts, False)(query, key)

    def weighted(self, subscripts: str, weights: Array, value: Array) -> Array:
        return self._product(subscripts, True)(weights, value)

    def _product(self, subscripts: str, narrows_first_gradient: bool) -> Product:
        wide = functools.partial(jnp.einsum, subscripts, precision=self.precision)
        dtype, has_gpu = self.query.dtype, not isinstance(device.capabilities(), str)
        gains = has_gpu and dtype.itemsize == 2 and self.query.shape[-1] > _WIDEST_IN_FLOAT32
        if not gains or needs_exact_float32(self.precision):
            return wide

        def rounded(x: Array, y: Array) -> Array:
            factors = x.astype(dtype), y.astype(dtype)
            return jnp.einsum(subscripts, *factors, preferred_element_type=jnp.float32)

        def on_gpu(own: Product) -> Product:
            return lambda x, y: jax.lax.platform_dependent(x, y, cuda=own, default=wide)

        # Unlike a cast, a preset rounds the gradient that comes in, and not the one that goes out.
        narrow = on_gpu(
            functools.partial(
                jnp.einsum, subscripts, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32
            )
        )
        # Small gradients would vanish in float16.
        of_second = narrow if dtype == jnp.bfloat16 else wide
        of_first = of_second if narrows_first_gradient else wide
        product = jax.custom_jvp(on_gpu(rounded))
        product.defjvps(lambda t, _, x, y: of_first(t, y), lambda t, _, x, y: of_second(x, t))
        return product
