"""Launches the convolution's kernels."""

from typing import Annotated

import jax
import jax.numpy as jnp

from jax_na._delta.packed_call import PackedCall
from jax_na._delta.records import NAMESPACE, PACKING, Packing
from jax_na._runtime.cuda.records import Address, ConstFloats, Floats, Record, pointer
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.device import Card
from jax_na._transform.operation import Operands

Array = jax.Array

WIDEST_FILTER = 4
CHANNELS_OF_A_THREAD = 4
_THREADS = 128


class Convolution(Packing, namespace=NAMESPACE):
    activates: bool
    channels: int
    width: int
    batch_of_copy: int  # items that share a weight and a bias
    blocks_of_a_chunk: int
    x: Annotated[Address | None, pointer("const void")]  # [batch, length, channels]
    weight: ConstFloats  # [copies, channels, width]
    bias: ConstFloats  # [copies, channels]
    state: ConstFloats  # [batch, sequences, width - 1, channels]
    # [batch, length]: how many earlier inputs each token sees, or null if it sees all.
    reach: Annotated[Address | None, pointer("const int8_t")]


class ConvolutionGradients(Record, namespace=NAMESPACE):
    d_y: Annotated[Address | None, pointer("const void")]
    d_x: Annotated[Address | None, pointer("void")]
    d_state: Floats  # holds zeros, which stay for an empty sequence
    sums: Floats  # [batch * chunks, width + 1, channels]: for the weight's taps, then the bias


class ConvolutionCall(PackedCall):
    def __init__(self, name: str, card: Card, operands: Operands, activates: bool) -> None:
        self.x, self.state = x, state = operands["x"], operands["state"]
        super().__init__(f"jax_na_{name}", card, x, state.shape[1], operands.get("offsets"))
        (batch, length, channels), (copies, _, width) = x.shape, operands["weight"].shape
        blocks = -(-channels // (CHANNELS_OF_A_THREAD * _THREADS))
        self.check_work(blocks)
        reach = operands["reach"].astype(jnp.int8) if "reach" in operands else None
        self.problem = Convolution(
            **vars(self.packing),
            activates=activates,
            channels=channels,
            width=width,
            batch_of_copy=batch // copies,
            blocks_of_a_chunk=blocks,
            x=self.read(x, x.dtype),
            weight=self.read(operands["weight"], jnp.float32, copies * channels * width),
            bias=self.read(operands["bias"], jnp.float32, copies * channels),
            state=self.read(state, jnp.float32, batch * state.shape[1] * (width - 1) * channels),
            reach=self.read(reach, jnp.int8, batch * length),
        )

    def forward(self) -> Array:
        self._launch("delta/convolution", self.write_tokens(self.x))
        return self.run()[0]

    def backward(self, d_y: Array) -> list[Array]:
        """Returns d_x, d_state, and sums [copies, chunks, width + 1, channels] for the filters."""
        problem = self.problem
        chunks = problem.batch // problem.batch_of_copy, problem.batch_of_copy * problem.chunks
        arrays = ConvolutionGradients(
            self.read(d_y, self.x.dtype, self.x.size),
            self.write_tokens(self.x),
            self.write(self.state, zeroed=bool(problem.offsets)),
            self.write(
                jax.ShapeDtypeStruct((*chunks, problem.width + 1, problem.channels), "float32")
            ),
        )
        self._launch("delta/convolution_gradients", arrays)
        return self.run()

    def _launch(self, header: str, results: Record | Address | None) -> None:
        problem = self.problem
        kernel = PACKING.plus(
            Convolution,
            ConvolutionGradients,
            Element=element_type(self.x.dtype),
            kHasReach=bool(problem.reach),
            kWidestFilter=WIDEST_FILTER,
            kFilterChannels=CHANNELS_OF_A_THREAD,
            kThreads=_THREADS,
        ).kernel(header)
        blocks = problem.batch * problem.chunks * problem.blocks_of_a_chunk
        self.launch(kernel, blocks, problem, results)
