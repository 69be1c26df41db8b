"""The records that kernels of every kind share."""

from typing import Annotated, Any, Self

from jax_na._runtime.cuda.records import Address, Floats, Record, Uint32, pointer
from jax_na._runtime.cuda.source import Prelude
from jax_na._runtime.custom_call import round_up

UNIT = 16  # bytes
PANEL_CHANNELS = 64  # of vectors that TMA has put into shared memory
WIDEST_VECTOR_IN_REGISTERS = 256  # bytes
WIDEST_SUMS = 256  # channels, that one warp's registers hold


def kernel_dim(dim: int, itemsize: int) -> int:
    """Returns the head size of the attention kernels that take heads of `dim`.

    A product takes 16 channels. Float32, and rows in shared memory, move 128 bytes at a time.
    Wider heads than a warp can sum come in two slices of whole panels.
    """
    if dim > WIDEST_SUMS:
        return round_up(dim, 2 * PANEL_CHANNELS)
    is_narrow = itemsize == 2 and 2 * dim <= WIDEST_VECTOR_IN_REGISTERS
    return round_up(dim, 16 if is_narrow else 128 // itemsize)


class Vectors(Record):
    """A [tokens, heads, dim] array, where `tokens` runs over all leading axes.

    Other arrays' heads may lie between its tokens. Sizes count units, so 32 bits reach 64 GiB.
    For a kernel with `kHalfUnits`, they count 8 bytes.
    """

    data: Annotated[Address | None, pointer("uint4")] = None
    token_units: Uint32 = 0
    head_units: Uint32 = 0

    @classmethod
    def of(cls, address: Address | None, like: Any, first_head: int = 0, unit: int = UNIT) -> Self:
        """Describes an array of the type `like`, from one of its heads on."""
        if address is None:
            return cls()
        head_units, rest = divmod(like.shape[-1] * like.dtype.itemsize, unit)
        if (
            rest
            or like.size // like.shape[-1] >= 2**31
            or like.size * like.dtype.itemsize >= unit << 32
        ):
            raise ValueError(
                f"an array is {like.dtype}{list(like.shape)}, and the kernels take fewer than 2^31 "
                "vectors and 64 GiB, in multiples of 16 bytes."
            )
        first = address + first_head * head_units * unit
        return cls(first, like.shape[-2] * head_units, head_units)


class ForwardArrays(Record):
    """The results of attention's forward pass."""

    out: Vectors
    lse: Floats  # [tokens, heads]; like the rest, it may be null
    lse_remainder: Floats  # what rounding takes from each of the two
    remainder: Vectors
    heavy_keys: Floats = None  # [tokens, heads], as in `Results`


class Divisor(Record):
    """Lets csrc/common/divisor.cuh divide with one multiplication."""

    by: Uint32
    multiplier: Uint32
    shift: Uint32

    @classmethod
    def of(cls, by: Any) -> Self:
        by = int(by)
        shift = (by - 1).bit_length()
        return cls(by, ((1 << shift) - by << 32) // by + 1, shift)


COMMON = Prelude(
    (Vectors, ForwardArrays, Divisor),
    {
        "kPanelChannels": PANEL_CHANNELS,
        "kWidestVectorInRegisters": WIDEST_VECTOR_IN_REGISTERS,
        "kHalfUnits": False,
    },
)
