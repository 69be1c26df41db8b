"""What one launch of an attention kernel has to do."""

import dataclasses
import enum
import functools
import math

from jax_na._attention.functions.remains import Functions
from jax_na._attention.patterns.axes import AnyAxis, FineAxis, RangeAxis, spans
from jax_na._runtime.cuda.vectors import WIDEST_SUMS
from jax_na._runtime.device import Card


class Pass(enum.Enum):
    FORWARD = "forward"
    QUERY_GRADIENT = "query"
    RPB_GRADIENT = "rpb"  # of the patch kernels; it computes the query's gradient too
    KEY_GRADIENT = "key"
    BIAS_GRADIENT = "bias"  # of the flash kernels
    TANGENT = "tangent"


class Element(enum.Enum):
    """The values are the types of csrc/common/types.cuh."""

    BFLOAT16 = "Bfloat16"
    FLOAT16 = "Float16"
    TF32 = "Tf32"  # float32, rounded in products
    FLOAT32 = "Float32"

    @property
    def bytes(self) -> int:
        return 2 if self in (Element.BFLOAT16, Element.FLOAT16) else 4


@dataclasses.dataclass(frozen=True)
class Problem:
    """A pass's rows are its queries, and its columns their keys. In the key pass they swap."""

    kind: Pass
    axes: tuple[AnyAxis, ...]  # three
    batch: int  # of each copy
    heads: int
    kv_heads: int
    kernel_dim: int
    has_rpb: bool
    card: Card
    copies: int = 1  # parts of the batch, each with an rpb of its own
    element: Element = Element.BFLOAT16
    hides_keys: bool = False
    has_slots: bool = False
    bakes_slots: bool = False  # in place of that: the batch shares them, and stencils hold them
    unfused_slot_bytes: int = 0  # of each query, if this is one of the unfused operations
    has_dropout: bool = False
    is_capped: bool = False
    other_heads: int = 0  # that a packed array has beside the query's
    additional_keys: int = 0  # that each row sees besides its window
    bias: tuple[int, ...] = ()  # the shape of a pair bias, [items, heads, queries, keys]
    bias_bytes: int = 0  # of an entry
    has_pair_masks: bool = False
    has_squares: bool = False  # one of those masks, which each stage brings
    functions: Functions = Functions()  # noqa: RUF009
    varied: frozenset[str] = frozenset()  # their values that have a gradient or a tangent
    diagonals: int = 0  # the entries of a band's rpb
    narrower_value: int = 0  # the flash kernels' head size for the values, if that is smaller
    values_are_in_keys: bool = False  # as their first channels
    # If items have lengths of their own: the axes whose windows hold those of every item.
    sized_axes: tuple[AnyAxis, ...] = ()
    has_half_units: bool = False  # some vector ends after 8 of 16 bytes; only patches take that

    @property
    def value_dim(self) -> int:
        return self.narrower_value or self.kernel_dim

    @property
    def column_arrays(self) -> int:
        return 1 if self.values_are_in_keys else 2

    @property
    def vector_bytes(self) -> int:
        return self.kernel_dim * self.element.bytes

    @property
    def rpb_sizes(self) -> list[int]:
        return [1, 1, self.diagonals] if self.diagonals else [x.rpb_size for x in self.axes]

    @property
    def rpb_origins(self) -> list[int]:
        return [0, 0, self.diagonals // 2] if self.diagonals else [x.rpb_origin for x in self.axes]

    @property
    def rpb_size(self) -> int:
        """The entries of one head's rpb."""
        return math.prod(self.rpb_sizes) * self.has_rpb

    @property
    def rows_are_keys(self) -> bool:
        return self.kind is Pass.KEY_GRADIENT

    @property
    def row_heads(self) -> int:
        """The heads of the rows, summed over all copies."""
        return self.copies * (self.kv_heads if self.rows_are_keys else self.heads)

    @property
    def sources(self) -> int:
        """In the tangent pass, each column comes a second time as its tangent."""
        return 2 if self.kind is Pass.TANGENT else 1

    @property
    def has_ranges(self) -> bool:
        return isinstance(self.axes[2], RangeAxis)

    @property
    def has_pair_arrays(self) -> bool:
        return bool(self.bias) or self.has_pair_masks

    @property
    def needs_flash(self) -> bool:
        """Whether it has something that the patch kernels do not take."""
        has_terms = self.has_ranges or self.has_pair_arrays or bool(self.functions.arguments)
        return has_terms or self.kernel_dim > WIDEST_SUMS

    @property
    def needs_patches(self) -> bool:
        has_fine_rpb = self.has_rpb and any(isinstance(x, FineAxis) for x in self.axes)
        return self.has_slots or self.bakes_slots or has_fine_rpb

    def visible_share(self, pairs: float) -> float | None:
        """Returns how much of so many pairs the windows fill, unless arrays hide some too."""
        if (
            self.has_ranges
            or self.sized_axes
            or self.hides_keys
            or self.has_pair_masks
            or self.functions.masks
            or not pairs
        ):
            return None
        return math.prod(spans(axis, self.rows_are_keys, 1).total for axis in self.axes) / pairs

    @functools.cached_property
    def first_axis(self) -> int:
        """The outermost axis that has more than one token. A block may sweep along it."""
        return next((a for a in range(2) if max(self.lengths(a)) > 1), 2)

    def lengths(self, axis: int = 2) -> tuple[int, int]:
        """Returns the rows and the columns along an axis."""
        own = self.axes[axis]
        return (own.key_length, own.length) if self.rows_are_keys else (own.length, own.key_length)
