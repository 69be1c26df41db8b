"""A kernel's source text: its constants, its records, and an include of its header."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_na._runtime.cuda.records import Record, declarations

_ELEMENTS = {"bool": "bool", "bfloat16": "Bfloat16", "float16": "Float16", "float32": "float"}


class Kernel(NamedTuple):
    name: str  # of its `extern "C"` function
    source: str


@dataclasses.dataclass(frozen=True)
class Prelude:
    """What stands before a kernel's header. A constant is a number, or the name of a type."""

    records: tuple[Any, ...] = ()
    constants: Mapping[str, int | str] = dataclasses.field(default_factory=dict)
    headers: tuple[str, ...] = ("common/types.cuh",)  # with the types that the records name

    def including(self, *headers: str) -> "Prelude":
        return dataclasses.replace(self, headers=(*self.headers, *headers))

    def plus(self, *records: type[Record], **constants: int | str) -> "Prelude":
        return Prelude((*self.records, *records), {**self.constants, **constants}, self.headers)

    def kernel(self, header: str, preamble: str = "") -> Kernel:
        """The header csrc/attention/flash/forward.cuh is "attention/flash/forward".

        It defines jax_na_flash_forward. `preamble` stands between the constants and that header.
        """
        constants = "".join(_constant(*item) for item in self.constants.items())
        includes = "".join(f'#include "{name}"\n' for name in self.headers)
        return Kernel(
            "jax_na_" + header.removeprefix("attention/").replace("/", "_"),
            f"{includes}{declarations(self.records)}"
            f'namespace jax_na {{\n{constants}}}\n{preamble}#include "{header}.cuh"\n',
        )


def element_type(dtype: Any, is_exact: bool | None = None) -> str:
    """Names a type of csrc/common/types.cuh. Matrix products say whether float32 `is_exact`."""
    if dtype == np.float32 and is_exact is not None:
        return "Float32" if is_exact else "Tf32"
    return _ELEMENTS[np.dtype(dtype).name]


def _constant(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};\n"
    if isinstance(value, bool | np.bool_):
        return f"[[maybe_unused]] constexpr bool {name} = {str(value).lower()};\n"
    return f"[[maybe_unused]] constexpr int {name} = {int(value)};\n"
