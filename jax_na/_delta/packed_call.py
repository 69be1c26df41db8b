"""What the kernels of the delta rule and of the convolution do alike for packed sequences."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._delta import records
from jax_na._delta.packing import CHUNK, chunk_count
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Address
from jax_na._runtime.device import Card

_CLEARING_BLOCKS = 256


class PackedCall(Call):
    """A call on arrays [batch, length, ...], whose items hold `sequences` sequences each."""

    def __init__(
        self, name: str, card: Card, like: Any, sequences: int, offsets: jax.Array | None
    ) -> None:
        super().__init__(name, card)
        batch, length = like.shape[:2]
        address = self.read(offsets, jnp.int32, batch * (sequences + 1))
        self.packing = records.Packing(
            batch, length, sequences, chunk_count(length, offsets), address
        )

    def check_work(self, pieces_of_a_token: int, states: int = 0) -> None:
        """The kernels number their pieces of work in 32 bits."""
        packing = self.packing
        tokens = packing.batch * (packing.length + CHUNK + packing.sequences + states)
        if tokens * pieces_of_a_token >= 2**31:
            raise ValueError(
                f"{self.name} would have 2^31 pieces of work for {packing.batch} x "
                f"{packing.length} tokens. Split the batch, or pass implementation='xla'."
            )

    def write_tokens(self, like: Any) -> Address | None:
        """Adds a result in which the tokens that belong to no sequence are zeros."""
        address = self.write(like)
        if self.packing.offsets:
            words = math.prod(like.shape[2:]) * like.dtype.itemsize // 4
            kernel = records.PACKING.kernel("delta/clearing")
            self.launch(kernel, _CLEARING_BLOCKS, self.packing, address, words)
        return address
