"""The part of the GatedDeltaNet layer that nnx and linen share. Imports no Flax."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.nn import initializers

from jax_na._arrays.broadcasting import where_rows
from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._arrays.offsets import checked_offsets
from jax_na._delta.api import gated_delta_rule, gated_delta_rule_step
from jax_na._delta.conv.api import causal_conv1d, causal_conv1d_step
from jax_na._delta.packing import (
    checked_lengths,
    each_to_its_length,
    owners,
    sequence_count,
    without_padding,
)
from jax_na._delta.pool import Paging, Slots, checked_paging
from jax_na._transform.automatic import axes_of, call_partitioned
from jax_na._transform.operation import Operands

Array = jax.Array

Variant = Literal["qwen", "kimi"]

default_kernel_init = initializers.lecun_normal()
_EPSILONS = {"qwen": 1e-6, "kimi": 1e-5}  # of the RMS norm in those models


class GatedDeltaCache(NamedTuple):
    """One layer's pools, with a slot for each sequence that is being served."""

    conv: Array  # [slots, conv_width - 1, channels]
    state: Array  # [slots, value heads, key_dim, value_dim]


def _log_of_decay_rate(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16)).astype(dtype)


def _inverse_softplus_of_a_step(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Kimi's steps start between 0.001 and 0.1, evenly in their logarithm."""
    step = 10 ** jax.random.uniform(key, shape, minval=-3, maxval=-1)
    return jnp.log(jnp.expm1(step)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Sizes:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    variant: Variant

    @classmethod
    def of(cls, layer: Any) -> "Sizes":
        if layer.variant not in get_args(Variant):
            raise ValueError(f"variant is {layer.variant!r}; pass 'qwen' or 'kimi'.")
        sizes = {field.name: getattr(layer, field.name) for field in dataclasses.fields(cls)[:-1]}
        if min(sizes.values()) < 1 or layer.num_value_heads % layer.num_key_heads:
            raise ValueError(
                f"the sizes are {sizes}; each must be at least 1, and num_key_heads must divide "
                "num_value_heads."
            )
        return cls(**sizes, variant=layer.variant)

    @property
    def keys(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def gates(self) -> int:
        return self.num_value_heads * (self.key_dim if self.variant == "kimi" else 1)

    def projections(self, features: int) -> dict[str, tuple[int, int]]:
        """Kimi's `z` and `a` start from narrower projections, `z_down` and `a_down`."""
        outputs = {
            "qkv": self.channels,
            "z": self.values,
            "b": self.num_value_heads,
            "a": self.gates,
        }
        shapes = {name: (features, n) for name, n in outputs.items()}
        for name in "za" if self.variant == "kimi" else "":
            shapes[f"{name}_down"] = features, self.value_dim
            shapes[name] = self.value_dim, outputs[name]
        return shapes | {"out": (self.values, features)}

    def arrays(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """Returns the other parameters' initializers and shapes."""
        first_bias = _inverse_softplus_of_a_step if self.variant == "kimi" else initializers.ones
        return {
            "conv": (initializers.lecun_normal(1, 0), (self.channels, self.conv_width)),
            "A_log": (_log_of_decay_rate, (self.num_value_heads,)),
            "dt_bias": (first_bias, (self.gates,)),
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


def _pool(cache: Any) -> Array:
    if not isinstance(cache, GatedDeltaCache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass what init_cache returns.")
    return cache.state


def _state_axes(x: Array, pool: Array) -> tuple[Any, ...]:
    """Returns the mesh axes of the states that a batch reads from a pool."""
    batch = axes_of(x)[0]
    return (batch, *(None if axis == batch else axis for axis in axes_of(pool)[1:]))


def _read(
    x: Array, cache: GatedDeltaCache, own: Paging, offsets: Array | None, lengths: Array | None
) -> tuple[Array, ...]:
    """Returns the input with zeros for its padding, and the initial states."""
    is_live = own.after.is_live
    if offsets is not None:
        is_live = is_live[owners(offsets, x.shape[1]).sequence][None]
    if lengths is not None:
        is_live = is_live[:, None] & (
            jnp.arange(x.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
        )
    return (where_rows(is_live, x, 0), *map(own.initial.read, cache))


def _write(cache: GatedDeltaCache, final: GatedDeltaCache, own: Slots) -> tuple[Array, ...]:
    return tuple(map(own.write, cache, final))


@dataclasses.dataclass(frozen=True)
class Bound:
    """A layer with its parameters: the projections as functions, and the other arrays."""

    layer: Any
    project: dict[str, Callable[[Array], Array]]
    arrays: Operands

    def run(
        self,
        x: Array,
        cu_seqlens: Any,
        segment_ids: Any = None,
        initial: Any = (None, None),
        lengths: Array | None = None,
    ) -> tuple[Array, GatedDeltaCache]:
        offsets = checked_offsets(cu_seqlens, *x.shape[:2])
        x = without_padding(x, offsets)

        def over_sequences(function: Any, state: Array | None, *tokens: Array) -> Any:
            if lengths is not None:
                return each_to_its_length(function, lengths, state, tokens)
            return function(
                *tokens, initial_state=state, cu_seqlens=offsets, segment_ids=segment_ids
            )

        qkv, weight = self._conv_inputs(x)
        convolve = functools.partial(causal_conv1d, weight=weight, activation="silu")
        qkv, conv = over_sequences(convolve, initial[0], qkv)
        rule = functools.partial(
            gated_delta_rule,
            qk_l2norm=True,
            batch_invariant=self.layer.batch_invariant,
            implementation=self.layer.implementation,
        )
        out, state = over_sequences(rule, initial[1], *self._rule_inputs(x, qkv))
        return self._output(x, out), GatedDeltaCache(conv, state)

    def prefill(
        self,
        x: Array,
        cache: GatedDeltaCache,
        slots: Any,
        has_initial_state: Any,
        cu_seqlens: Any,
        lengths: Any,
    ) -> tuple[Array, GatedDeltaCache]:
        lengths = checked_lengths(lengths, cu_seqlens, x)
        offsets = checked_offsets(cu_seqlens, *x.shape[:2])
        sequences = sequence_count(offsets, x.shape[0])
        own = checked_paging(slots, None, has_initial_state, (sequences,), _pool(cache))
        # The projections have no bias, so zeros in give zeros out.
        axes = [axes_of(x), *(_state_axes(x, pool) for pool in cache)]
        x, *initial = call_partitioned(_read, axes, x, cache, own, offsets, lengths)
        y, final = self.run(x, offsets, None, initial, lengths)
        pools = call_partitioned(_write, list(map(axes_of, cache)), cache, final, own.after)
        return y, GatedDeltaCache(*pools)

    def decode(
        self,
        x: Array,
        cache: GatedDeltaCache,
        slots: Any,
        initial_slots: Any,
        has_initial_state: Any,
    ) -> tuple[Array, GatedDeltaCache]:
        own = checked_paging(slots, initial_slots, has_initial_state, x.shape[:-1], _pool(cache))
        (x,) = call_partitioned(
            lambda live, x: (where_rows(live, x, 0),), [axes_of(x)], own.after.is_live, x
        )
        paging = {
            "slots": slots,
            "initial_slots": initial_slots,
            "has_initial_state": has_initial_state,
        }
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

    def _gate(self, name: str, x: Array) -> Array:
        return self.project[name](self.project[f"{name}_down"](x) if self._is_kimi else x)

    @property
    def _is_kimi(self) -> bool:
        return bool(self.layer.variant == "kimi")

    def _beside(self, name: str, x: Array) -> Array:
        """Returns a parameter for the last axis of `x`, with its rank and dtype."""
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
        a, b = self._gate("a", x).astype(wide), self.project["b"](x).astype(wide)
        rate, step = (
            jnp.exp(self._beside("A_log", a)),
            jax.nn.softplus(a + self._beside("dt_bias", a)),
        )
        g = (
            -rate[..., None] * step.reshape(*b.shape, sizes.key_dim)
            if self._is_kimi
            else -rate * step
        )
        largest_beta = 2 if self.layer.allow_negative_eigenvalues else 1
        return query, key, value, g, largest_beta * jax.nn.sigmoid(b)

    def _output(self, x: Array, out: Array) -> Array:
        z = self._gate("z", x)
        y, gate = (a.reshape(out.shape).astype(compute_dtype(out)) for a in (out, z))
        epsilon = (
            _EPSILONS[self.layer.variant] if self.layer.epsilon is None else self.layer.epsilon
        )
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + epsilon)
        y *= self._beside("norm", y) * (jax.nn.sigmoid if self._is_kimi else jax.nn.silu)(gate)
        return self.project["out"](y.astype(out.dtype).reshape(z.shape))
