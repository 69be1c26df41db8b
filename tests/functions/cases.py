"""Calls with mask functions, score functions and lists of blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tests.functions.reference import Case

_RNG = np.random.default_rng(0)
_DOCUMENTS = np.int32(np.cumsum(_RNG.random((2, 300)) < 0.01, 1))
_KEY_MASK = _RNG.random((2, 300)) < 0.8
CAUSAL = {"is_causal": True}


def bucket(distance):
    far = 4 + (jnp.log(jnp.abs(distance) / 4 + 1e-3) * 1.7).astype("int32")
    return jnp.where(jnp.abs(distance) < 4, jnp.abs(distance), jnp.minimum(far, 15)) + 16 * (
        distance > 0
    )


def prefix(x, b, h, q, k):
    return (k <= q) | (k < x["prefix"][b])


def t5(x, s, b, h, q, k):
    return s + x["table"][h, bucket(k - q)]


def alibi(x, s, b, h, q, k):
    return s + 0.02 * x["slopes"][h] * (k - q)


def sam(x, s, b, h, q, k):
    return s + x["rows"][b, h, q, k // 20] + x["columns"][b, h, q, k % 20]


def gated(x, s, b, h, q, k):
    return 4 * jnp.tanh(s * x["gates"][b, q, h] / 4) + x["importance"][b, k] * x["slopes"][h]


_PREFIX = {"prefix": np.int32([70, 200])}
_GATED = {"gates": (2, 300, 2), "importance": (2, 300), "slopes": (2,)}
_SAM = {"rows": ((2, 2, 300, 15), None), "columns": ((2, 2, 300, 20), None)}

DENSE = {
    "prefix": Case(prefix, arrays=_PREFIX, dim=128),
    "long_and_sparse": Case(
        lambda x, b, h, q, k: (abs(q - k) < 70 + 64 * h) | (k < 3) | ((q > 2200) & (k % 700 == 0)),
        grid=(2300,),
        batch=1,
        kv_heads=1,
        dim=16,
    ),
    "empty_rows_and_tiles": Case(
        lambda x, b, h, q, k: (q >= 150 * b + 3) & ((q - k) % 5 == 1) & (k >= 130), keys=(420,)
    ),
    "documents_and_alibi": Case(
        lambda x, b, h, q, k: x["ids"][b, q] == x["ids"][b, k],
        alibi,
        {"ids": _DOCUMENTS, "slopes": (2,)},
        CAUSAL,
        dim=64,
    ),
    "mask_from_a_table": Case(
        lambda x, b, h, q, k: x["edges"][q, k] | x["coarse"][h, q // 7, k // 50],
        arrays={"edges": _RNG.random((300, 300)) < 0.1, "coarse": _RNG.random((2, 43, 6)) < 0.3},
    ),
    "keys_alone": Case(
        lambda x, b, h, q, k: k % 3 == b,
        lambda x, s, b, h, q, k: s + x["of_keys"][b, h, k],
        {"of_keys": (2, 4, 300)},
        heads=4,
        kv_heads=2,
    ),
    "strided": Case(
        lambda x, b, h, q, k: (k <= q - 5) & ((q - k) % (3 + h) == 0), t5, {"table": (2, 32)}
    ),
    "narrow_band": Case(
        lambda x, b, h, q, k: (q + k) % 3 > 0, options={"local_window_size": (9, 4)}
    ),
    "t5": Case(None, t5, {"table": (2, 32)}, {"key_mask": _KEY_MASK}, dim=64),
    "t5_cross_wide": Case(
        None, t5, {"table": (2, 32)}, grid=(70,), keys=(200,), kv_heads=1, dim=192
    ),
    "every_distance": Case(
        None,
        lambda x, s, b, h, q, k: s + x["table"][h, jnp.clip(k - q, -150, 150) + 150],
        {"table": (2, 301), "bias": (1, 2, 300, 300)},
    ),
    "offsets": Case(
        lambda x, b, h, q, k: q - k < 90,
        t5,
        {"table": (2, 32)},
        CAUSAL | {"query_offset": np.int32([330, 17])},
        grid=(70,),
        keys=(400,),
    ),
    "decoding": Case(
        prefix,
        alibi,
        _PREFIX | {"slopes": (4,)},
        {"query_offset": 250},
        (1,),
        (300,),
        heads=4,
        kv_heads=2,
    ),
    "sam": Case(None, sam, _SAM, dim=64),
    "sam_transposed": Case(
        None, lambda x, s, b, h, q, k: sam(x, s, b, h, k, q), _SAM, {"key_mask": _KEY_MASK}
    ),
    "gated": Case(prefix, gated, _PREFIX | _GATED, dim=128),
    "graph_distance": Case(
        None,
        lambda x, s, b, h, q, k: s + x["table"][h, x["hops"][b, q, k]],
        {"table": (2, 12), "hops": np.int8(_RNG.integers(-14, 14, (2, 300, 300)))},
    ),
    "flattened_grid": Case(
        None,
        lambda x, s, b, h, q, k: s + x["table"][q // 20 - k // 20 + 14, q % 20 - k % 20 + 19, h],
        {"table": (29, 39, 2)},
    ),
    "bias_from_a_table": Case(
        None, lambda x, s, b, h, q, k: s + x["pairs"][h, q, k], {"pairs": ((2, 300, 300), None)}
    ),
    "decay": Case(
        None,
        lambda x, s, b, h, q, k: s * jax.nn.sigmoid(x["decay"][h, abs(q - k)]),
        {"decay": (2, 300)},
    ),
    "points": Case(
        lambda x, b, h, q, k: jnp.abs(x["cells"][q] - x["cells"][k]).max() < 3,
        lambda x, s, b, h, q, k: (
            s - ((x["at"][b, q] - x["at"][b, k]) ** 2).sum() + x["at"][b, q] @ x["at"][b, k]
        ),
        {"cells": np.int32(_RNG.integers(0, 6, (300, 2))), "at": (2, 300, 3)},
    ),
    "nan_where_hidden": Case(
        lambda x, b, h, q, k: k < q,
        lambda x, s, b, h, q, k: (
            s * jnp.sqrt(x["ids"][b, q] - x["ids"][b, k] + 0.5) - x["slopes"][h] * jnp.log(q - k)
        ),
        {"slopes": (2,), "ids": _DOCUMENTS},
        tame=lambda x, s, b, h, q, k: (
            s * jnp.sqrt(abs(x["ids"][b, q] - x["ids"][b, k]) + 0.5)
            - x["slopes"][h] * jnp.log(jnp.maximum(q - k, 1))
        ),
    ),
    "nan_in_a_table_where_hidden": Case(
        None,
        lambda x, s, b, h, q, k: s - x["slopes"][h] * jnp.sqrt(q - k),
        {"slopes": (2,)},
        CAUSAL,
        tame=lambda x, s, b, h, q, k: s - x["slopes"][h] * jnp.sqrt(abs(q - k)),
    ),
    "hides_by_its_score": Case(
        None,
        lambda x, s, b, h, q, k: jnp.where((q + k) % 4 * (q > 9) > 0, jax.nn.softplus(s), -jnp.inf),
    ),
    "steep": Case(None, lambda x, s, b, h, q, k: s * (3 + x["temperature"]), {"temperature": ()}),
    "everything": Case(
        prefix,
        gated,
        _PREFIX | _GATED | {"bias": (1, 2, 300, 300), "sinks": (2,)},
        {
            "key_mask": _KEY_MASK,
            "segment_ids": _DOCUMENTS,
            "logits_soft_cap": 3.0,
            "mask": _RNG.random((1, 2, 300, 300)) < 0.9,
        },
        kv_heads=1,
    ),
}


def window_of_each_head(x, b, h, q, k):
    return (abs(q[0] - k[0]) <= h + 1) & (abs(q[1] - k[1]) <= 2 * h + 1)


def radius_of_each_token(x, b, h, q, k):
    return (q[0] - k[0]) ** 2 + (q[1] - k[1]) ** 2 <= x["radius"][b, *q]


def by_distance(x, s, b, h, q, k):
    return s - x["slopes"][h] * jnp.hypot(q[0] - k[0], q[1] - k[1])


def by_depth(x, s, b, h, q, k):
    return s - x["slopes"][h] * (x["depth"][b, *q] - x["depth"][b, *k]) ** 2


def scaled_by_depth(x, s, b, h, q, k):
    return by_depth(x, s * jax.nn.sigmoid(x["depth"][b, *k]), b, h, q, k) + 0.1 * jnp.cos(
        q[0] - k[0]
    )


_MAP = {"radius": np.int32(_RNG.integers(0, 20, (2, 18, 21))), "depth": (2, 18, 21), "slopes": (2,)}
_SMALL = Case(arrays=_MAP, grid=(18, 21), window={"kernel_size": (5, 7)}, kernels=None)
_GENERAL = dataclasses.replace(
    _SMALL, mask=radius_of_each_token, score=scaled_by_depth, kernels="flash"
)
_RPB = _MAP | {"rpb": (2, 9, 13)}

WINDOWS = {
    "window_of_each_head": dataclasses.replace(
        _SMALL, mask=window_of_each_head, score=by_distance, arrays=_RPB
    ),
    "dilated": dataclasses.replace(
        _SMALL, score=by_distance, window={"kernel_size": 5, "dilation": (2, 3)}
    ),
    "circular": dataclasses.replace(
        _SMALL,
        mask=window_of_each_head,
        score=by_distance,
        window={"kernel_size": 5, "boundary": "circular"},
    ),
    "radius_of_each_token": dataclasses.replace(
        _SMALL, mask=radius_of_each_token, score=by_depth, additional=3
    ),
    "large": dataclasses.replace(
        _GENERAL, score=by_depth, window={"kernel_size": (15, 16)}, dim=64
    ),
    "general": dataclasses.replace(_GENERAL, arrays=_RPB, additional=70, kv_heads=1),
    "general_dilated": dataclasses.replace(
        _GENERAL, window={"kernel_size": 4, "dilation": 2, "boundary": ("truncate", "shift")}
    ),
    "block_of_queries": dataclasses.replace(
        _GENERAL, grid=(7, 21), keys=(18, 21), options={"query_offset": (9, 0)}
    ),
    "finer_queries": dataclasses.replace(
        _GENERAL,
        grid=(18, 21),
        keys=(9, 7),
        window={"kernel_size": 3},
        options={"queries_per_key": (2, 3)},
        arrays=_MAP | {"rpb": (2, 5, 5)},
    ),
    "cache": Case(
        lambda x, b, h, q, k: (q[0] - k[0]) % 3 < 2,
        lambda x, s, b, h, q, k: s + x["table"][h, bucket(k[0] - q[0])] * x["of_keys"][k[0]],
        {"table": (2, 32), "of_keys": (200,)},
        {"query_offset": np.int32([150, 7])},
        (20,),
        (200,),
        window={"kernel_size": 40, "is_causal": True},
    ),
    "volume": Case(
        lambda x, b, h, q, k: (k[0] <= q[0]) | (k[2] == q[2]),
        lambda x, s, b, h, q, k: s * (1 + 0.2 * x["frames"][h, q[0], k[0]]),
        {"frames": (2, 5, 5)},
        grid=(5, 6, 9),
        dim=24,
        window={"kernel_size": (3, 5, 5)},
    ),
}

BLOCKS = {
    "of_64": Case(grid=(600,), block_size=64, dim=128),
    "of_128_causal": Case(
        grid=(1100,), batch=1, block_size=128, listed=(1, 2, 5), options=CAUSAL, dim=64
    ),
    "causal": Case(grid=(100,), block_size=12, options=CAUSAL, dim=8),
    "of_7": Case(block_size=7, keys=(350,), listed=(1, 1, 4)),
    "of_key_heads": Case(
        grid=(330,), heads=4, kv_heads=2, block_size=32, additional=5, arrays={"sinks": (4,)}
    ),
    "of_300": Case(grid=(700,), keys=(2500,), batch=1, block_size=300, listed=(1, 2, 2), dim=16),
    "no_blocks": Case(block_size=64, listed=(2, 1, 0)),
    "with_functions": Case(
        lambda x, b, h, q, k: (q[0] + k[0]) % 3 > 0,
        lambda x, s, b, h, q, k: alibi(x, s, b, h, q[0], k[0]),
        {"slopes": (2,)},
        {"key_mask": _KEY_MASK, "logits_soft_cap": 3.0},
        block_size=32,
    ),
    "squares": Case(
        grid=(20, 27),
        keys=(17, 30),
        block_size=8,
        options={"key_mask": _RNG.random((2, 17, 30)) < 0.8},
    ),
    "odd_rectangles": Case(
        radius_of_each_token,
        scaled_by_depth,
        _MAP,
        grid=(18, 21),
        block_size=(3, 5),
        listed=(2, 2, 12),
    ),
    "cubes": Case(grid=(6, 9, 10), block_size=4, dim=64, additional=9, listed=(2, 2, 4)),
    "frames": Case(grid=(3, 16, 20), batch=1, block_size=(1, 8, 16), listed=(1, 2, 4), dim=24),
}

CASES = {
    f"{kind}-{name}": case
    for kind, cases in {"dense": DENSE, "window": WINDOWS, "blocks": BLOCKS}.items()
    for name, case in cases.items()
}
