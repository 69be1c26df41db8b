"""The part of the GatedDeltaNet layer that nnx and linen share. Imports no Flax."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import initializers

from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._delta.api import gated_delta_rule, gated_delta_rule_step
from jax_na._delta.conv.api import causal_conv1d, causal_conv1d_step
from jax_na._delta.packing import (
    checked_offsets,
    owners,
    sequence_count,
    where_rows,
    without_padding,
)
from jax_na._delta.pool import Slots, checked_slots
from jax_na._transform.automatic import axes_of, call_partitioned
from jax_na._transform.operation import Operands

Array = jax.Array

default_kernel_init = initializers.lecun_normal()


class GatedDeltaCache(NamedTuple):
    """One layer's pools, with a slot for each sequence that is being served."""

    conv: Array  # [slots, conv_width - 1, channels]
    state: Array  # [slots, value heads, key_dim, value_dim]


def _log_of_decay_rate(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Sizes:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @classmethod
    def of(cls, layer: Any) -> "Sizes":
        sizes = {field.name: getattr(layer, field.name) for field in dataclasses.fields(cls)}
        if min(sizes.values()) < 1 or layer.num_value_heads % layer.num_key_heads:
            raise ValueError(
                f"the sizes are {sizes}; each must be at least 1, and num_key_heads must divide "
                "num_value_heads."
            )
        return cls(**sizes)

    @property
    def keys(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    def projections(self, features: int) -> dict[str, tuple[int, int]]:
        heads = self.num_value_heads
        outputs = {"qkv": self.channels, "z": self.values, "b": heads, "a": heads}
        from_input = {name: (features, n) for name, n in outputs.items()}
        return from_input | {"out": (self.values, features)}

    def arrays(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """The other parameters' initializers and shapes."""
        return {
            "conv": (initializers.lecun_normal(1, 0), (self.channels, self.conv_width)),
            "A_log": (_log_of_decay_rate, (self.num_value_heads,)),
            "dt_bias": (initializers.ones, (self.num_value_heads,)),
            "norm": (initializers.ones, (self.value_dim,)),
        }

    def empty_cache(self, slots: int, dtype: Any) -> GatedDeltaCache:
        conv = jnp.zeros((slots, self.conv_width - 1, self.channels), dtype)
        shape = slots, self.num_value_heads, self.key_dim, self.value_dim
        return GatedDeltaCache(conv, jnp.zeros(shape, compute_dtype(conv)))


def check_input(x: Array, axes: tuple[str, ...], features: int | None = None) -> None:
    if x.ndim != len(axes) + 1 or features not in (None, x.shape[-1]):
        raise ValueError(
            f"the input has shape {x.shape}; this call takes "
            f"[{', '.join(axes)}, {features or 'features'}]."
        )


def init_cache(layer: Any, slots: int) -> GatedDeltaCache:
    wide = promoted_dtype(layer.param_dtype, jnp.float32)
    return Sizes.of(layer).empty_cache(slots, wide if layer.dtype is None else layer.dtype)


def _slots(cache: Any, slots: Any, has_initial_state: Any, sequences: int) -> Slots:
    if not isinstance(cache, GatedDeltaCache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass what init_cache returns.")
    return checked_slots(slots, has_initial_state, sequences, cache.state)


def _state_axes(x: Array, pool: Array) -> tuple[Any, ...]:
    """The mesh axes of the states that a batch reads from a pool."""
    batch = axes_of(x)[0]
    return (batch, *(None if axis == batch else axis for axis in axes_of(pool)[1:]))


def _read(x: Array, cache: GatedDeltaCache, own: Slots, offsets: Array | None) -> tuple[Array, ...]:
    """The input with zeros for the sequences that are padding, and the initial states."""
    is_live = own.is_live
    if offsets is not None:
        is_live = is_live[owners(offsets, x.shape[1]).sequence][None]
    return (where_rows(is_live, x, 0), *map(own.read, cache))


def _write(cache: GatedDeltaCache, final: GatedDeltaCache, own: Slots) -> tuple[Array, ...]:
    return tuple(map(own.write, cache, final))


@dataclasses.dataclass(frozen=True)
class Bound:
    """A layer with its parameters: the projections as functions, and the other arrays."""

    layer: Any
    project: dict[str, Callable[[Array], Array]]
    arrays: Operands

    def run(
        self, x: Array, cu_seqlens: Any, initial: Any = (None, None)
    ) -> tuple[Array, GatedDeltaCache]:
        cu_seqlens = checked_offsets(cu_seqlens, *x.shape[:2])
        x = without_padding(x, cu_seqlens)
        qkv, conv = causal_conv1d(
            *self._conv_inputs(x),
            activation="silu",
            initial_state=initial[0],
            cu_seqlens=cu_seqlens,
        )
        out, state = gated_delta_rule(
            *self._rule_inputs(x, qkv),
            initial_state=initial[1],
            cu_seqlens=cu_seqlens,
            qk_l2norm=True,
            batch_invariant=self.layer.batch_invariant,
            implementation=self.layer.implementation,
        )
        return self._output(x, out), GatedDeltaCache(conv, state)

    def prefill(
        self, x: Array, cache: GatedDeltaCache, slots: Any, has_initial_state: Any, cu_seqlens: Any
    ) -> tuple[Array, GatedDeltaCache]:
        offsets = checked_offsets(cu_seqlens, *x.shape[:2])
        own = _slots(cache, slots, has_initial_state, sequence_count(offsets, x.shape[0]))
        # The projections have no bias, so zeros in give zeros out.
        x, *initial = call_partitioned(
            _read, [axes_of(x), *(_state_axes(x, pool) for pool in cache)], x, cache, own, offsets
        )
        y, final = self.run(x, offsets, initial)
        pools = call_partitioned(_write, list(map(axes_of, cache)), cache, final, own)
        return y, GatedDeltaCache(*pools)

    def decode(
        self, x: Array, cache: GatedDeltaCache, slots: Any, has_initial_state: Any
    ) -> tuple[Array, GatedDeltaCache]:
        own = _slots(cache, slots, has_initial_state, x.shape[0])
        (x,) = call_partitioned(
            lambda live, x: (where_rows(live, x, 0),), [axes_of(x)], own.is_live, x
        )
        paging = {"slots": slots, "has_initial_state": has_initial_state}
        qkv, conv = causal_conv1d_step(
            *self._conv_inputs(x), cache.conv, **paging, activation="silu"
        )
        out, state = gated_delta_rule_step(
            *self._rule_inputs(x, qkv),
            cache.state,
            **paging,
            qk_l2norm=True,
            implementation=self.layer.implementation,
        )
        return self._output(x, out), GatedDeltaCache(conv, state)

    def _beside(self, name: str, x: Array) -> Array:
        """A parameter for the last axis of `x`, with its rank and dtype."""
        return jnp.expand_dims(self.arrays[name].astype(x.dtype), range(x.ndim - 1))

    def _conv_inputs(self, x: Array) -> tuple[Array, Array]:
        qkv = self.project["qkv"](x)
        return qkv, self.arrays["conv"].astype(qkv.dtype)

    def _rule_inputs(self, x: Array, qkv: Array) -> tuple[Array, Array, Array, Array, Array]:
        sizes, wide = Sizes.of(self.layer), compute_dtype(qkv)
        query, key, value = jnp.split(qkv, [sizes.keys, 2 * sizes.keys], -1)
        query, key = (
            a.reshape(*x.shape[:-1], sizes.num_key_heads, sizes.key_dim) for a in (query, key)
        )
        value = value.reshape(*x.shape[:-1], sizes.num_value_heads, sizes.value_dim)
        a, b = (self.project[name](x).astype(wide) for name in "ab")
        g = -jnp.exp(self._beside("A_log", a)) * jax.nn.softplus(a + self._beside("dt_bias", a))
        return query, key, value, g, jax.nn.sigmoid(b)

    def _output(self, x: Array, out: Array) -> Array:
        z = self.project["z"](x)
        y, gate = (a.reshape(out.shape).astype(compute_dtype(out)) for a in (out, z))
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + self.layer.epsilon)
        y *= self._beside("norm", y) * jax.nn.silu(gate)
        return self.project["out"](y.astype(out.dtype).reshape(z.shape))
