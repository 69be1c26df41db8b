"""Reads one layer's arrays out of a mapping with PyTorch's names. Imports no PyTorch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NAMES_SHOWN = 5


class StateReader:
    """Collects every fault, so that `finish` names them all at once."""

    def __init__(self, state: Mapping[str, Any], prefix: str) -> None:
        self._state, self._prefix = state, f"{prefix.rstrip('.')}." if prefix else ""
        self._unused = {name for name in state if name.startswith(self._prefix)}
        self._faults: list[str] = []

    def has(self, *starts: str) -> bool:
        return any(name.removeprefix(self._prefix).startswith(starts) for name in self._unused)

    def read(self, name: str, shape: tuple[int, ...], hint: str = "") -> Any:
        """Gives zeros in place of a missing or misshapen array."""
        name = self._prefix + name
        self._unused.discard(name)
        if name not in self._state:
            self._faults.append(f"{name} is missing")
        elif (given := tuple(np.shape(self._state[name]))) != shape:
            self._faults.append(f"{name} has shape {given}, not {shape}{hint}")
        else:
            return np.asarray(self._state[name])
        return np.zeros(shape)

    def finish(self) -> None:
        left = sorted(self._unused)
        faults = self._faults + [
            f"{name} has no place in this layer" for name in left[:_NAMES_SHOWN]
        ]
        if len(left) > _NAMES_SHOWN:
            faults.append(f"nor have {len(left) - _NAMES_SHOWN} more; is prefix right?")
        if faults:
            raise ValueError(f"the weights do not fit the layer: {'; '.join(faults)}.")


def in_place_of(parameter: Any, weight: Any) -> jax.Array:
    """Gives a weight the parameter's dtype and sharding. No device gets more than its shard."""
    weight = np.asarray(weight).astype(parameter.dtype)
    if isinstance(parameter, jax.core.Tracer) or not getattr(parameter, "committed", True):
        return jnp.asarray(weight)
    return jax.device_put(weight, getattr(parameter, "sharding", None))
