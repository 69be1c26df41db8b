"""Cards to plan and route for, whatever this machine has."""

from jax_na._runtime.device import Card

H100 = Card("H100", (9, 0), 132, 227 * 1024)
B200 = Card("B200", (10, 0), 148, 227 * 1024)
A100 = Card("A100", (8, 0), 108, 163 * 1024)
RTX_3090 = Card("RTX 3090", (8, 6), 82, 99 * 1024)
RTX_4090 = Card("RTX 4090", (8, 9), 128, 99 * 1024)
RTX_5090 = Card("RTX 5090", (12, 0), 170, 99 * 1024)
T4 = Card("T4", (7, 5), 40, 64 * 1024)
H200 = Card("H200", (9, 0), 132, 227 * 1024)
L4 = Card("L4", (8, 9), 58, 99 * 1024)
L40 = Card("L40", (8, 9), 142, 99 * 1024)

_BY_NAME = {x.name: x for x in (T4, A100, RTX_3090, L4, L40, RTX_4090, H100, H200, B200, RTX_5090)}


def named(name: str) -> Card:
    if not isinstance(name, str) or name.upper() not in _BY_NAME:
        raise ValueError(f"card is {name!r}; pass one of {', '.join(map(repr, _BY_NAME))}.")
    return _BY_NAME[name.upper()]
