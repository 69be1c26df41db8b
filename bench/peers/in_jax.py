"""The calls of the peers that run in JAX. Each function yields nothing unless its peer is there."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bench.peers import is_installed
from bench.timer import Call

Contenders = Iterator[tuple[str, Call]]


def cudnn(varied: Sequence[Any], fixed: Sequence[Any] = (), **options: Any) -> Contenders:
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
    yield "cuDNN", Call(attend, varied, fixed)


def flash_attention(
    vectors: Sequence[Any], is_causal: bool, local_window_size: tuple[int, int] = (-1, -1)
) -> Contenders:
    if is_installed("FlashAttention-3"):
        attend = importlib.import_module("flash_attn3_jax").flash_mha
        options = {"is_causal": is_causal, "window_size": local_window_size}
        yield "FlashAttention-3", Call(functools.partial(attend, **options), vectors)


def flash_attention_step(vectors: Sequence[Any], is_causal: bool, **arrays: Any) -> Contenders:
    """Yields a call for each number of splits of the cache."""

    def attend(splits: int, vectors: Any, arrays: Any) -> Any:
        step = importlib.import_module("flash_attn3_jax").flash_mha_with_kvcache
        return step(*vectors, **arrays, is_causal=is_causal, num_splits=splits)

    for splits in (1, 4, 16) * is_installed("FlashAttention-3"):
        yield "FlashAttention-3", Call(functools.partial(attend, splits), (), (vectors, arrays))


def tokamax(varied: Sequence[Any], fixed: Sequence[Any] = (), **options: Any) -> Contenders:
    """Yields a call for each of its own backends."""
    for backend in ("mosaic", "triton") * is_installed("Tokamax"):
        importlib.import_module("absl.flags").FLAGS.mark_as_parsed()  # or it reads sys.argv
        attend = importlib.import_module("tokamax").dot_product_attention
        call = functools.partial(attend, implementation=backend, **options)
        yield "Tokamax", Call(call, varied, fixed)


def cuequivariance(vectors: Sequence[Any], bias: Any, mask: Any) -> Contenders:
    """Takes the arrays of `triangle_attention`, and lays them out for the peer beforehand."""

    def attend(*arrays: Any) -> Any:
        triangle = importlib.import_module("cuequivariance_jax").triangle_attention
        return triangle(*arrays, arrays[0].shape[-1] ** -0.5)[0]

    if is_installed("cuEquivariance"):
        varied = [*(jnp.swapaxes(x, 2, 3) for x in vectors), bias.astype(jnp.float32)]
        yield "cuEquivariance", Call(attend, varied, [mask[:, :, None, None]])
