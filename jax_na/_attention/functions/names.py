"""The names of the operands that carry a function's values to its pairs."""

from typing import Literal, get_args

# "list" is the mask of block-sparse attention.
Role = Literal["mask", "score", "list"]
# A value is [batch, *tokens, heads, n], or [batch, heads, n] if it belongs to no token. Its batch
# and its heads may have size 1.
Owner = Literal["query", "key", "head"]

MOST_VALUES = 128  # of one function, for one owner


def value_name(role: Role, owner: Owner, number: int) -> str:
    return f"{role}_{owner}{number}"


OWNERS: dict[str, Owner] = {
    value_name(role, owner, number): owner
    for role in get_args(Role)
    for owner in get_args(Owner)
    for number in range(MOST_VALUES)
}
QUERY_VALUES, KEY_VALUES, HEAD_VALUES = (
    tuple(name for name, its in OWNERS.items() if its == owner) for owner in get_args(Owner)
)
# On a shard of a sequence, [batch]: the positions of its first query and its first key.
ORIGINS = ("query_origin", "key_origin")
