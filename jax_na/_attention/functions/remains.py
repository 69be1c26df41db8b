"""The static part of a call's functions: what the backends compute for each pair."""

from typing import NamedTuple

from jax_na._attention.functions import nodes
from jax_na._attention.functions.blocks import Blocks
from jax_na._attention.functions.names import Role
from jax_na._attention.functions.nodes import Node
from jax_na._attention.functions.split import addends

ARGUMENTS: dict[Role, str] = {"mask": "mask_mod", "score": "score_mod", "list": "block_indices"}


class Functions(NamedTuple):
    """Each function is one of the score and of operands that `names.py` describes."""

    mask: Node | None = None
    score: Node | None = None
    list: Node | None = None
    blocks: Blocks | None = None
    # The functions that have left a band the operand "rpb", [heads, 2 n - 1]. Its middle entry is
    # that of a key at its query's position.
    in_rpb: tuple[Role, ...] = ()

    @property
    def by_role(self) -> dict[Role, Node]:
        return {role: getattr(self, role) for role in ARGUMENTS if getattr(self, role)}

    @property
    def masks(self) -> tuple[Node, ...]:
        return tuple(x for x in (self.mask, self.list) if x)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the arguments in which the caller has passed the functions."""
        roles = {*self.by_role, *self.in_rpb}
        return tuple(name for role, name in ARGUMENTS.items() if role in roles)

    @property
    def only_adds(self) -> bool:
        """Whether the score passes through unchanged, except for what is added to it."""
        return not self.score or addends(self.score) is not None

    @property
    def values(self) -> dict[str, Node]:
        found = nodes.inputs_of(*self.by_role.values())
        return {name: x for name, x in found.items() if name != nodes.SCORE}
