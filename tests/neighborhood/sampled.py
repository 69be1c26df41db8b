"""The oracle for a few rows of a problem that is too large to work out whole."""

import functools

import numpy as np

from tests import oracle
from tests.closeness import assert_within_roundings


def check_sampled_rows(case, inputs, cotangents, found):
    """Checks the corners and two random tokens of the last head, as queries and as keys.

    A key's gradient takes each query's output and log-sum-exp from `found`, as the kernels do.
    """
    given = inputs | {"d_out": cotangents[0], "out": found["out"]}
    x = {n: _last_head(a[..., -1, :]) for n, a in given.items() if n != "rpb"}
    x |= {"d_lse": _last_head(cotangents[1][..., -1:]), "lse": _last_head(found["lse"][..., -1:])}
    table = np.float64(inputs["rpb"][-1]).ravel() if "rpb" in inputs else None
    rng = np.random.default_rng(0)
    last = np.array(case.grid) - 1
    for position in [0 * last, last, rng.integers(last), rng.integers(last)]:
        token = np.ravel_multi_index(position, case.grid)
        for as_key, names in ((False, ("out", "lse", "d_query")), (True, ("d_key", "d_value"))):
            others, entries = _partners(case, position, as_key)
            bias = 0 if table is None else table[entries][:, None]
            pairs = (others, [token]) if as_key else ([token], others)
            rows = {name: found[name][(-1, *position, -1)] for name in names}
            assert_within_roundings(
                rows, *_sums(x, *pairs, bias, case.dim**-0.5, as_key), found["out"].dtype
            )


def _last_head(array):
    return np.asarray(array[-1]).astype(np.float64).reshape(-1, array.shape[-1])


def _partners(case, position, as_key):
    """The tokens that meet one token, and each pair's table entry."""
    tokens = entries = np.zeros(1, int)
    for at, *axis in zip(position, case.grid, *case.window.values(), strict=True):
        length, kernel = axis[:2]
        pairs = _seen_by(at, *axis) if as_key else oracle.axis_window(at, *axis)
        own_tokens, own_entries = np.array(pairs).T[:2]
        tokens = (tokens[:, None] * length + own_tokens).ravel()
        entries = (entries[:, None] * (2 * kernel - 1) + own_entries).ravel()
    return tokens, entries


@functools.cache
def _seen_by(key, length, kernel, stride, dilation, causal, boundary):
    assert boundary == "shift"
    near = range(max(key - kernel * dilation, key % dilation), key + kernel * dilation, dilation)
    axis = length, kernel, stride, dilation, causal, boundary
    return [
        (q, (key - q) // dilation + kernel - 1)
        for q in near
        if q < length and key // dilation in oracle.axis_slots(q, *axis)[1]
    ]


def _sums(x, queries, keys, bias, scale, as_key):
    """Values and sizes as in the oracle. One of `queries` and `keys` is a single token."""
    q, d_out, d_lse, out, lse = (x[n][queries] for n in ("query", "d_out", "d_lse", "out", "lse"))
    k, v = x["key"][keys], x["value"][keys]
    logits = scale * (q * k).sum(1, keepdims=True) + bias
    if not as_key:
        lse = np.logaddexp.reduce(logits)[0]
    weights = np.exp(logits - lse)

    def results(q, k, v, d_out, d_lse, out, sign):
        out = out if as_key else (weights * v).sum(0)
        d_logits = weights * ((d_out * (v + sign * out)).sum(1, keepdims=True) + d_lse)
        return {
            "out": out,
            "d_query": scale * (d_logits * k).sum(0),
            "d_key": scale * (d_logits * q).sum(0),
            "d_value": (weights * d_out).sum(0),
        }

    arrays = q, k, v, d_out, d_lse, out
    values, sizes = results(*arrays, -1), results(*map(np.abs, arrays), 1)
    return values | {"lse": lse}, sizes | {"lse": 1 + np.abs(lse)}
