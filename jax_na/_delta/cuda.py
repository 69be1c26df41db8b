"""The limits of the kernels of csrc/delta, and their launches."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._delta import records, scans
from jax_na._delta.packed_call import PackedCall
from jax_na._delta.packing import CHUNK
from jax_na._runtime.cuda.records import Address, size_of
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import Vectors
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_too_large
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_WIDEST_KEY = 128
# By the kernel's key size: the shared memory of the gradients with a gate for each channel.
_CHANNEL_GRADIENTS_BYTES = {64: 99 << 10, 128: 124 << 10}
_HEADS_OF_A_BLOCK = 2  # in the terms' kernel
# In a block of the recurrence. A few long sequences should spread over the whole card.
_DECODING_WARPS, _LONG_WARPS = 4, 2

_FLOATS = ("query", "key", "value", "g", "beta", "state")


class Mode(enum.Enum):
    """How the forward pass runs. Each value is the name of its custom call."""

    CHUNKED = "forward"
    TOKEN_BY_TOKEN = "recurrence"
    STEP = "step"


def why_not(operands: Operands, card: Card | str, backward: bool = False) -> str | None:
    if isinstance(card, str):
        return card
    value, key_dim = operands["value"], operands["key"].shape[-1]
    if value.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernels take float16 or bfloat16, and the inputs are {value.dtype}"
    if key_dim > _WIDEST_KEY or key_dim % 8 or value.shape[-1] % 8:
        return (
            f"the head sizes are {key_dim} and {value.shape[-1]}; the kernels take multiples of 8, "
            f"and keys of at most {_WIDEST_KEY}"
        )
    needed = _CHANNEL_GRADIENTS_BYTES[scans.kernel_dim(key_dim)]
    if backward and _gates_channels(operands) and card.shared_bytes < needed:
        return (
            "the gradient of a gate for each channel of a key over 64 needs more shared memory "
            f"than the {card.name} has"
        )
    return why_too_large("value", value.shape, max(key_dim, value.shape[-1]), 2)


@dataclasses.dataclass(frozen=True)
class Launcher:
    mode: Mode
    scale: float
    qk_l2norm: bool
    card: Card
    forks: bool = dataclasses.field(default=False, kw_only=True)  # as in `DeltaRule`

    def with_terms(self, operands: Operands) -> Operands:
        """Adds what each chunk contributes, whatever state it meets."""
        if "terms" in operands:
            return operands
        call = _RuleCall("terms", self, operands)
        terms = call.place_terms(call.write(call.terms_type))
        problem = call.problem
        chunks = problem.batch * problem.chunks
        if problem.channel_terms:
            kernel = call.prelude.kernel("delta/channel_terms")
            call.launch(kernel, chunks * problem.heads, problem, terms)
        else:
            parts = -(-problem.heads // problem.key_heads // _HEADS_OF_A_BLOCK)
            kernel = call.prelude.plus(kHeadsOfABlock=_HEADS_OF_A_BLOCK).kernel("delta/terms")
            call.launch(kernel, chunks * problem.key_heads * parts, problem, terms, parts)
        return operands | {"terms": call.run()[0]}

    def forward(self, operands: Operands, _results: Any) -> tuple[Array, Array]:
        call, state = _RuleCall(self.mode.value, self, operands), operands["state"]
        outputs = records.Outputs(
            call.write_token_vectors(operands["value"]),
            call.write(state, start=state if self.mode is Mode.STEP else None),
        )
        if self.mode is Mode.CHUNKED:
            terms = call.read_terms(self.with_terms(operands)["terms"])
            scans.launch(call, call.prelude, call.problem, terms, outputs)
            _launch_repair(call, outputs)
        else:
            paging = self._paging(call, operands) if self.mode is Mode.STEP else records.Paging()
            _launch_recurrence(call, paging, outputs)
        out, final = call.run()
        return out, final

    def backward(
        self,
        operands: Operands,
        _out: Array,
        _final: Array,
        d_out: Array,
        d_final: Array | None,
        _wanted: Sequence[str],
    ) -> Operands:
        """Recomputes the states. XLA may keep the forward pass's terms, which are the same."""
        call, state = _RuleCall("backward", self, operands), operands["state"]
        terms = call.read_terms(self.with_terms(operands)["terms"])
        problem = call.problem
        gradients = records.Gradients(
            call.read_vectors(d_out, operands["value"]),
            call.read(d_final, jnp.float32, state.size),
            d_query=call.write_token_vectors(operands["query"]),
            d_key=call.write_token_vectors(operands["key"]),
            d_value=call.write_token_vectors(operands["value"]),
            d_g=call.write_tokens(operands["g"]),
            d_beta=call.write_tokens(operands["beta"]),
            d_initial=call.write(state),
        )
        row_bytes = 2 * records.VALUE_SLAB * problem.value_slabs
        rows = [scans.kernel_dim(problem.key_dim), CHUNK] * 2
        history = records.History(*(call.workspace(call.for_chunks(row_bytes * n)) for n in rows))
        scans.launch(call, call.prelude, problem, terms, records.Backward(history, gradients))
        kernel = call.prelude.kernel(f"delta/{'sm90' if self.card.is_hopper else 'sm80'}/gradients")
        blocks = problem.batch * problem.chunks * problem.key_heads
        call.launch(kernel, blocks, problem, terms, history, gradients)
        return dict(zip(_FLOATS, call.run(), strict=True))

    def maps(self, operands: Operands, d_out: Array | None = None) -> list[Array]:
        """Returns the `A`, `B` and `C` of split.py for each sequence.

        `C` is empty without `d_out`.
        """
        call, b = _RuleCall("maps", self, operands), operands["state"]
        terms = call.read_terms(operands["terms"])
        arrays = records.Maps(
            call.write(Shape((*b.shape[:-1], b.shape[-2]), b.dtype)),
            call.write(b),
            call.read_vectors(d_out, operands["value"]),
            call.write(Shape((0,), b.dtype) if d_out is None else b),
        )
        scans.launch(call, call.prelude, call.problem, terms, arrays)
        return call.run()

    def _paging(self, call: "_RuleCall", operands: Operands) -> records.Paging:
        """Also launches the kernel that copies the initial states that would be overwritten."""
        problem = call.problem
        sequences = problem.batch * problem.sequences
        copied = sequences * self.forks
        paging = records.Paging(
            call.read(operands["slots"], jnp.int32, problem.batch * problem.length),
            call.read(operands["initial_slots"], jnp.int32, sequences),
            call.workspace(Shape((copied, *operands["state"].shape[2:]), jnp.float32)),
            call.workspace(Shape((copied,), jnp.int32)),
        )
        if self.forks:
            kernel = records.RULE.kernel("delta/state_copies")
            call.launch(kernel, sequences * problem.heads, problem, paging)
        return paging


class _RuleCall(PackedCall):
    """A custom call with the operands that every kernel of the rule takes."""

    def __init__(self, name: str, launcher: Launcher, operands: Operands) -> None:
        query, value, state = (operands[name] for name in ("query", "value", "state"))
        (key_heads, key_dim), (heads, value_dim) = query.shape[2:], value.shape[2:]
        states = state.shape[1]
        sequences = operands["initial_slots"].shape[1] if "initial_slots" in operands else states
        card, offsets = launcher.card, operands.get("offsets")
        super().__init__(f"jax_na_delta_{name}", card, value, sequences, offsets)
        self.check_work(heads * max(key_dim, value_dim) // 8, states)
        gates, dim = math.prod(value.shape[:3]), scans.kernel_dim(key_dim)
        self.gates_channels = _gates_channels(operands)
        self.problem = records.Problem(
            **vars(self.packing),
            normalizes=launcher.qk_l2norm,
            states=states,
            key_heads=key_heads,
            heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            value_slabs=-(-value_dim // records.VALUE_SLAB),
            scale=launcher.scale,
            query=self.read_vectors(query, query),
            key=self.read_vectors(operands["key"], query),
            value=self.read_vectors(value, value),
            g=self.read(operands["g"], jnp.float32, gates * key_dim**self.gates_channels),
            beta=self.read(operands["beta"], jnp.float32, gates),
            initial=self.read(
                state, jnp.float32, len(value) * states * heads * key_dim * value_dim
            ),
        )
        self.prelude = records.RULE.plus(
            records.channel_terms(dim),
            Element=element_type(value.dtype),
            kDim=dim,
            kGatesChannels=self.gates_channels,
            kCardSharedBytes=card.shared_bytes,
            kChannelGradientsBytes=_CHANNEL_GRADIENTS_BYTES[dim],
        )
        more = size_of(records.channel_terms(dim)) * self.gates_channels
        self.terms_type = self.for_chunks(size_of(records.ChunkTerms) + more)

    def for_chunks(self, size: int) -> Shape:
        """Returns the type of a buffer with `size` bytes for each chunk and head."""
        problem = self.problem
        return Shape((problem.batch, problem.chunks, problem.heads, size), jnp.uint8)

    def read_terms(self, terms: Array) -> Address | None:
        return self.place_terms(self.read(terms, jnp.uint8, self.terms_type.size))

    def place_terms(self, terms: Address | None) -> Address | None:
        """Tells the problem where the channel terms lie: behind all the others."""
        if terms and self.gates_channels:
            behind = terms + self.for_chunks(size_of(records.ChunkTerms)).size
            self.problem = dataclasses.replace(self.problem, channel_terms=behind)
        return terms

    def write_token_vectors(self, like: Array) -> Vectors:
        return Vectors.of(self.write_tokens(like), like)


def _launch_recurrence(call: _RuleCall, paging: records.Paging, outputs: records.Outputs) -> None:
    """A lane takes two channels instead of four if the card would be idle. That changes no bit."""
    problem, is_paged = call.problem, bool(paging.slots)
    states = problem.batch * problem.sequences * problem.heads
    is_busy = states * -(-problem.value_dim // 16) >= 4 * call.card.processors
    own_channels = 4 if is_paged or is_busy else 2
    tiles = -(-problem.value_dim // (4 * own_channels))
    warps = _DECODING_WARPS if is_paged else _LONG_WARPS
    kernel = call.prelude.plus(
        kIsPaged=is_paged,
        kOwnChannels=own_channels,
        kMostWarps=_DECODING_WARPS,
        kLongWarps=_LONG_WARPS,
    ).kernel("delta/recurrence")
    blocks = -(-states * tiles // warps)
    call.launch(kernel, blocks, problem, paging, outputs, tiles, threads=32 * warps)


def _launch_repair(call: _RuleCall, outputs: records.Outputs) -> None:
    problem, own_channels, warps = call.problem, 4, _DECODING_WARPS
    tiles = -(-problem.value_dim // (4 * own_channels))
    kernel = call.prelude.plus(kOwnChannels=own_channels, kWarps=warps).kernel("delta/repair")
    blocks = -(-problem.batch * problem.sequences * problem.heads * tiles // warps)
    call.launch(kernel, blocks, problem, outputs, tiles)


def _gates_channels(operands: Operands) -> bool:
    return operands["g"].shape[-1] > 1
