"""The limits of the convolution's kernels, and their launches."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._delta.packed_call import PackedCall
from jax_na._delta.records import NAMESPACE, PACKING, Packing
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import (
    Address,
    ConstFloats,
    ConstInts,
    Floats,
    Record,
    Uint32,
    pointer,
)
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import COMMON
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_not_dtype
from jax_na._transform.operation import Operands

Array = jax.Array

_WIDEST_FILTER = 4
_CHANNELS_OF_A_THREAD = 4
_THREADS = 128

Elements = Annotated[Address | None, pointer("const void")]


class Convolution(Packing, namespace=NAMESPACE):
    channels: int
    batch_of_copy: int  # items that share a weight and a bias
    blocks_of_a_chunk: int
    x: Elements  # [batch, length, channels]
    weight: ConstFloats  # [copies, channels, width]
    bias: ConstFloats  # [copies, channels], or null
    state: ConstFloats  # [batch, sequences, width - 1, channels]
    # [batch, length]: how many earlier inputs each token sees, or null if it sees all.
    reach: Annotated[Address | None, pointer("const int8_t")]


class ConvolutionGradients(Record, namespace=NAMESPACE):
    d_y: Elements
    d_x: Annotated[Address | None, pointer("void")]
    d_state: Floats  # holds zeros, which stay for an empty sequence
    sums: Floats  # [batch * chunks, width + 1, channels]: for the weight's taps, then the bias


class ConvolutionStep(Record, namespace=NAMESPACE):
    """Each array starts with a batch axis. A slot of `states` or more is none."""

    channels: Uint32
    sequences: Uint32  # of each batch item
    tokens: Uint32  # of each sequence
    states: Uint32  # in each item's pool
    x: Elements  # [sequences, tokens, channels]
    weight: Elements  # [channels, width]
    bias: ConstFloats  # [channels], or null
    slots: ConstInts  # [sequences, tokens]
    initial_slots: ConstInts  # [sequences]
    copies: Elements  # of the initial states, [sequences, width - 1, channels], or null


def why_not(x: Array, width: int) -> str | None:
    if not 2 <= width <= _WIDEST_FILTER or x.shape[-1] % _CHANNELS_OF_A_THREAD:
        return (
            f"there are {width} taps and {x.shape[-1]} channels; the kernels take 2 to 4 taps and "
            "a multiple of 4 channels"
        )
    return why_not_dtype(x) or why_symbolic({"x": x})


def _constants(operands: Operands, activates: bool) -> dict[str, Any]:
    return {
        "Element": element_type(operands["x"].dtype),
        "kTaps": operands["weight"].shape[-1],
        "kActivates": activates,
        "kFilterChannels": _CHANNELS_OF_A_THREAD,
        "kThreads": _THREADS,
    }


def _blocks(channels: int) -> int:
    return -(-channels // (_CHANNELS_OF_A_THREAD * _THREADS))


def step(card: Card, operands: Operands, activates: bool, forks: bool) -> list[Array]:
    """Returns the output and the pool, for the operands of `step.ConvolutionStep`."""
    call, x, pool = Call("jax_na_convolution_step", card), operands["x"], operands["pool"]
    (batch, sequences, tokens, channels), initial = x.shape, operands["initial_slots"]
    copies = jnp.take_along_axis(pool, initial[..., None, None], 1, mode="clip") if forks else None
    problem = ConvolutionStep(
        channels=channels,
        sequences=sequences,
        tokens=tokens,
        states=pool.shape[1],
        x=call.read(x, x.dtype),
        weight=call.read(operands["weight"], x.dtype, batch * channels * (pool.shape[2] + 1)),
        bias=call.read(operands.get("bias"), jnp.float32, batch * channels),
        slots=call.read(operands["slots"], jnp.int32, batch * sequences * tokens),
        initial_slots=call.read(initial, jnp.int32, batch * sequences),
        copies=call.read(copies, x.dtype),
    )
    prelude = COMMON.plus(ConvolutionStep, **_constants(operands, activates))
    results = call.write(x), call.write(pool, start=pool)
    blocks = batch * sequences, _blocks(channels)
    call.launch(prelude.kernel("delta/convolution_step"), blocks, problem, *results)
    return call.run()


class ConvolutionCall(PackedCall):
    def __init__(self, name: str, card: Card, operands: Operands, activates: bool) -> None:
        self.x, self.state = x, state = operands["x"], operands["state"]
        super().__init__(f"jax_na_{name}", card, x, state.shape[1], operands.get("offsets"))
        (batch, length, channels), (copies, _, width) = x.shape, operands["weight"].shape
        blocks, self.constants = _blocks(channels), _constants(operands, activates)
        self.check_work(blocks)
        reach = operands["reach"].astype(jnp.int8) if "reach" in operands else None
        self.problem = Convolution(
            **vars(self.packing),
            channels=channels,
            batch_of_copy=batch // copies,
            blocks_of_a_chunk=blocks,
            x=self.read(x, x.dtype),
            weight=self.read(operands["weight"], jnp.float32, copies * channels * width),
            bias=self.read(operands.get("bias"), jnp.float32, copies * channels),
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
                jax.ShapeDtypeStruct(
                    (*chunks, self.state.shape[2] + 2, problem.channels), "float32"
                )
            ),
        )
        self._launch("delta/convolution_gradients", arrays)
        return self.run()

    def _launch(self, header: str, results: Record | Address | None) -> None:
        problem = self.problem
        kernel = PACKING.plus(
            Convolution, ConvolutionGradients, kHasReach=bool(problem.reach), **self.constants
        ).kernel(header)
        blocks = problem.batch * problem.chunks * problem.blocks_of_a_chunk
        self.launch(kernel, blocks, problem, results)
