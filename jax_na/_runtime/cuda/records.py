"""Records that cross from Python to a kernel. One class gives both the C++ struct and its bytes."""

import dataclasses
import functools
import math
import struct
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, dataclass_transform

import numpy as np

from jax_na._runtime.custom_call import round_up


@dataclasses.dataclass(frozen=True)
class Address:
    """A place in one of a call's buffers. Only the launcher knows where that lies."""

    buffer: int
    offset: int = 0  # bytes

    def __add__(self, offset: int) -> "Address":
        return Address(self.buffer, self.offset + offset)


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor that the launcher encodes: five axes of 16-bit elements, innermost first."""

    address: Address
    sizes: Sequence[int]
    strides: Sequence[int]  # in bytes, from the second axis on
    box: Sequence[int]  # the extents of one copy
    swizzle: int = 0  # bytes: 0, 64 or 128


class CType(NamedTuple):
    """A type that is no record. `code` is its format in the `struct` module, if it is a number."""

    name: str
    size: int
    code: str | None = None


class Length:
    """Annotates a sequence as a C array. Its items come flat, and zeros complete them."""

    def __init__(self, *extents: int) -> None:
        self.extents = extents


def pointer(to: str) -> CType:
    """Annotates `Address | None`."""
    return CType(f"{to}*", 8)


Uint8 = Annotated[int, CType("uint8_t", 1, "B")]
Uint32 = Annotated[int, CType("uint32_t", 4, "I")]
Floats = Annotated[Address | None, pointer("float")]
ConstFloats = Annotated[Address | None, pointer("const float")]
ConstInts = Annotated[Address | None, pointer("const int32_t")]
ConstWords = Annotated[Address | None, pointer("const uint32_t")]

_PLAIN_TYPES = {
    int: CType("int32_t", 4, "i"),
    float: CType("float", 4, "f"),
    bool: CType("bool", 1, "?"),
    TensorMap: CType("jax_na::TensorMap", 128),
}


@dataclass_transform(frozen_default=True)
class Record:
    """Subclasses are frozen dataclasses. A field that is None holds zeros.

    A record may extend one other record, which the C++ struct then extends too.
    """

    namespace: ClassVar[str]
    least_alignment: ClassVar[int]

    def __init_subclass__(cls, namespace: str = "jax_na", alignment: int = 1) -> None:
        cls.namespace, cls.least_alignment = namespace, alignment
        dataclasses.dataclass(frozen=True)(cls)


class Field(NamedTuple):
    name: str
    type: Any  # a CType or a record's class
    extents: tuple[int, ...]
    offset: int


class Layout(NamedTuple):
    fields: tuple[Field, ...]
    size: int
    alignment: int


def _base(record: type[Record]) -> Any:
    return None if record.__base__ is Record else record.__base__


def _resolve(hint: Any) -> tuple[Any, tuple[int, ...]]:
    """Returns a field's type, and its extents if it is an array."""
    if typing.get_origin(hint) is Annotated:
        inner, note = typing.get_args(hint)
        if isinstance(note, CType):
            return note, ()
        return _resolve(typing.get_args(inner)[0])[0], note.extents
    if type(None) in typing.get_args(hint):
        return _resolve(typing.get_args(hint)[0])
    return _PLAIN_TYPES.get(hint, hint), ()


@functools.cache
def layout(kind: Any) -> Layout:
    """Lays a type out as the C++ compiler does."""
    if isinstance(kind, CType):
        return Layout((), kind.size, kind.size)
    fields, size, alignment = layout(_base(kind)) if _base(kind) else Layout((), 0, 1)
    for own in dataclasses.fields(kind)[len(fields) :]:
        item, extents = _resolve(own.type)
        field = Field(own.name, item, extents, round_up(size, layout(item).alignment))
        fields, size = (*fields, field), field.offset + layout(item).size * math.prod(extents)
        alignment = max(alignment, layout(item).alignment)
    alignment = max(alignment, kind.least_alignment)
    return Layout(fields, round_up(size, alignment), alignment)


def size_of(record: Any) -> int:
    return layout(record).size


def cpp_name(kind: Any) -> str:
    return kind.name if isinstance(kind, CType) else f"{kind.namespace}::{kind.__name__}"


def pointer_to(record: type[Record]) -> CType:
    """The kernel must list the record too, before any that points to it."""
    return pointer(cpp_name(record))


def _with_parts(record: Any) -> Iterator[type[Record]]:
    for part in (_base(record), *(field.type for field in layout(record).fields)):
        if isinstance(part, type):
            yield from _with_parts(part)
    yield record


def _declaration(record: Any) -> str:
    (fields, size, alignment), base, name = layout(record), _base(record), record.__name__
    members = "".join(
        f"  {cpp_name(x.type)} {x.name}{''.join(f'[{n}]' for n in x.extents)};\n"
        for x in fields[len(layout(base).fields) if base else 0 :]
    )
    extends = f" : {cpp_name(base)}" if base else ""
    return (
        f"namespace {record.namespace} {{\n"
        f"struct alignas({alignment}) {name}{extends} {{\n{members}}};\n"
        f"static_assert(sizeof({name}) == {size});\n}}\n"
    )


@functools.cache
def declarations(records: tuple[Any, ...]) -> str:
    """Returns the C++ structs of these records, and of those that they contain."""
    ordered = dict.fromkeys(part for record in records for part in _with_parts(record))
    return "".join(map(_declaration, ordered))


def as_words(record: Record) -> list[Any]:
    """Returns the fields of a record that has only int32, for a table in device memory."""
    return list(vars(record).values())


class Packed:
    """The bytes of a kernel's arguments, and the places that the launcher must fill in."""

    def __init__(self, arguments: Sequence[Record | Address | int | None]) -> None:
        self.bytes = bytearray()
        self.offsets: list[int] = []  # of each argument
        self.addresses: list[tuple[int, Address]] = []
        self.tensor_maps: list[tuple[int, TensorMap]] = []
        for argument in arguments:
            kind: Any = _PLAIN_TYPES[int] if isinstance(argument, int) else pointer("void")
            kind = type(argument) if isinstance(argument, Record) else kind
            self.offsets.append(len(self.bytes))
            self.bytes += bytes(layout(kind).size)
            self._put(self.offsets[-1], kind, argument, cpp_name(kind))

    def _put(self, at: int, kind: Any, value: Any, name: str) -> None:
        if value is None:
            return
        if isinstance(value, Address):
            self.addresses.append((at, value))
        elif isinstance(value, TensorMap):
            self.tensor_maps.append((at, value))
        elif isinstance(kind, CType):
            try:
                struct.pack_into(f"<{kind.code}", self.bytes, at, np.asarray(value).item())
            except struct.error as error:
                raise ValueError(f"{name} is {value}, which is no {kind.name}.") from error
        else:
            for field in layout(kind).fields:
                items = getattr(value, field.name)
                items = items if field.extents and items is not None else [items]
                assert len(items) <= math.prod(field.extents), field
                for n, item in enumerate(items):
                    place = at + field.offset + n * layout(field.type).size
                    self._put(place, field.type, item, f"{name}.{field.name}")
