"""Describes a custom call as a list of launches. xla_ffi/launcher.cc carries it out."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_na._runtime import extension
from jax_na._runtime.cuda import compiler
from jax_na._runtime.cuda.records import Address, Packed, Record
from jax_na._runtime.cuda.source import Kernel
from jax_na._runtime.cuda.vectors import UNIT, Vectors
from jax_na._runtime.custom_call import varying_like
from jax_na._runtime.device import Card

Array = jax.Array
Shape = jax.ShapeDtypeStruct

# Exported programs hold the attributes, so the launcher must go on reading every version.
VERSION = 1
_MOST_BLOCKS = (2**31 - 1, 65535)

_only_traces = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def without_compiling() -> Iterator[None]:
    """For calls that are traced and never lowered, so that no kernel starts to compile."""
    with _only_traces(True):
        yield


class Launch(NamedTuple):
    kernel: Kernel
    blocks: tuple[int, ...]  # along two axes
    threads: int | None  # None for the kernel's launch bound
    shared_bytes: int  # dynamic ones, besides any that the header declares
    arguments: Packed


@dataclasses.dataclass(eq=False)
class Program:
    """What one custom call does. Buffers are named by their places in `buffers`."""

    name: str
    card: Card
    buffers: list[Shape] = dataclasses.field(default_factory=list)
    operands: list[int] = dataclasses.field(default_factory=list)
    results: list[int] = dataclasses.field(default_factory=list)
    cleared: list[int] = dataclasses.field(default_factory=list)
    reused: dict[int, int] = dataclasses.field(default_factory=dict)  # a result's operand
    launches: list[Launch] = dataclasses.field(default_factory=list)
    visible_share: float | None = None  # of the pairs that it computes; `explain` reports it

    def add(self, like: Any, to: list[int]) -> int:
        to.append(len(self.buffers))
        self.buffers.append(Shape(like.shape, like.dtype))
        return to[-1]

    def attributes(self) -> dict[str, Any]:
        """The launcher counts the operands first and then the results."""
        order = [*self.operands, *self.results]
        place = {number: n for n, number in enumerate(order)}
        kernels = [*dict.fromkeys(launch.kernel for launch in self.launches)]
        return {
            "version": np.int64(VERSION),
            "name": self.name,
            "sizes": _table([self.buffers[n].size * self.buffers[n].dtype.itemsize for n in order]),
            "cleared": _table([place[n] for n in self.cleared]),
            "copied": _table([(place[to], place[source]) for to, source in self.reused.items()]),
            "kernels": {str(n): self._binaries(kernel) for n, kernel in enumerate(kernels)},
            "launches": {
                str(n): self._describe(launch, kernels.index(launch.kernel), place)
                for n, launch in enumerate(self.launches)
            },
        }

    def _binaries(self, kernel: Kernel) -> dict[str, Any]:
        cubins = {
            f"sm_{major}{minor}": compiler.start(kernel, (major, minor)).result().cubin
            for major, minor in self.card.targets
        }
        digest = hashlib.sha256(b"".join(cubins.values())).hexdigest()
        return {"name": kernel.name, "digest": digest, "cubins": cubins}

    def _describe(self, launch: Launch, kernel: int, place: dict[int, int]) -> dict[str, Any]:
        binary = compiler.start(launch.kernel, self.card.targets[0]).result()
        threads = launch.threads or binary.threads
        shared = launch.shared_bytes + binary.shared_bytes
        packed = launch.arguments

        def slot(at: int, address: Address) -> tuple[int, ...]:
            return at, place[address.buffer], address.offset

        return {
            "kernel": np.int64(kernel),
            "sizes": _table([*launch.blocks, threads, shared]),
            "arguments": bytes(packed.bytes),
            "offsets": _table(packed.offsets),
            "addresses": _table([slot(*pair) for pair in packed.addresses]),
            "tensor_maps": _table(
                [
                    (*slot(at, x.address), *x.sizes, *x.strides, *x.box, x.swizzle)
                    for at, x in packed.tensor_maps
                ]
            ),
        }


class Call:
    """Collects buffers and launches, and then runs them in order as one custom call.

    Buffers are numbered as they come. An empty or absent array has no address, and gives null.
    """

    def __init__(
        self, name: str, card: Card, visible_share: float | None = None, unit: int = UNIT
    ) -> None:
        self.name, self.card, self.unit = name, card, unit
        self._program = Program(name, card, visible_share=visible_share)
        self._hidden: set[int] = set()
        self._arrays: dict[int, Any] = {}
        self.results: dict[int, Array] = {}  # by their buffers, once it has run

    def read(self, x: Any, dtype: Any, size: int | None = None) -> Address | None:
        """Adds an operand, which must have this dtype and, unless it is None, this size."""
        if x is None or x.size == 0:
            return None
        if x.dtype != dtype or size not in (None, x.size):
            raise ValueError(
                f"{self.name} got {x.dtype}{list(x.shape)} in place of {size} of {np.dtype(dtype)}."
            )
        number = next((n for n, known in self._arrays.items() if known is x), None)
        if number is None:
            number = self._program.add(x, self._program.operands)
            self._arrays[number] = x
        return Address(number)

    def write(self, like: Any, zeroed: bool = False, start: Array | None = None) -> Address | None:
        """Adds a result, which may start as zeros or take over the array `start`."""
        source = self.read(start, like.dtype, like.size)
        number = self._program.add(like, self._program.results)
        if like.size == 0:
            return None
        if source:
            self._program.reused[number] = source.buffer
        if zeroed:
            self._program.cleared.append(number)
        return Address(number)

    def workspace(self, like: Any, zeroed: bool = False) -> Address | None:
        """Adds a result that `run` leaves out."""
        if like.size == 0:
            return None
        self._hidden.add(len(self._program.buffers))
        return self.write(like, zeroed)

    def read_vectors(self, x: Array | None, like: Any) -> Vectors:
        """Adds an operand [..., heads, dim] with the dtype and size of `like`."""
        return Vectors.of(self.read(x, like.dtype, like.size), like, unit=self.unit)

    def write_vectors(self, like: Any) -> Vectors:
        return Vectors.of(self.write(like), like, unit=self.unit)

    def launch(
        self,
        kernel: Kernel,
        blocks: int | tuple[int, int],
        *arguments: Record | Address | int | None,
        threads: int | None = None,
        shared_bytes: int = 0,
    ) -> None:
        grid = blocks if isinstance(blocks, tuple) else (blocks, 1)
        if any(count > most for count, most in zip(grid, _MOST_BLOCKS, strict=True)):
            raise ValueError(f"{kernel.name} needs {grid} blocks, and CUDA takes {_MOST_BLOCKS}.")
        self._program.launches.append(
            Launch(kernel, grid, threads, shared_bytes, Packed(arguments))
        )
        for capability in () if _only_traces.value else self.card.targets:
            compiler.start(kernel, capability)

    def run(self) -> list[Array]:
        """Returns the results in the order of `write`.

        Only lowering waits for the binaries, so all kernels of a traced function compile together.
        """
        operands = [*map(jnp.asarray, self._arrays.values())]
        found = _launch.bind(*varying_like(operands, operands), program=self._program)
        self.results = dict(zip(self._program.results, found, strict=True))
        return [x for n, x in self.results.items() if n not in self._hidden]


def _table(rows: Any) -> np.ndarray:
    return np.array(rows, np.int64).ravel()


_launch = Primitive(extension.LAUNCHER)
_launch.multiple_results = True


@_launch.def_abstract_eval
def _result_types(first: Any, *_: Any, program: Program) -> list[Any]:
    """Results vary over the same mesh axes as the operands."""
    whole = first.sharding.update(spec=PartitionSpec())
    return [
        first.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=whole)
        for x in (program.buffers[n] for n in program.results)
    ]


def _lower(context: Any, *operands: Any, program: Program) -> Any:
    aliases = {
        program.operands.index(x): program.results.index(to) for to, x in program.reused.items()
    }
    rule = jax.ffi.ffi_lowering(extension.LAUNCHER, operand_output_aliases=aliases)
    return rule(context, *operands, **program.attributes())


mlir.register_lowering(_launch, _lower)
