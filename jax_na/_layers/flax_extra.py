"""Flax is optional, so its absence gets a message that names the remedy."""

import importlib.util


def require_flax(module: str) -> None:
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(f"{module} needs Flax; run `pip install flax`.", name="flax")
