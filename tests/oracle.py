"""Neighborhood attention and its gradients in float64 NumPy, straight from the definition.

Imports nothing from jax_na. Next to every result it gives a `size`: the sum of the magnitudes of
the terms behind each element, which is what rounding errors are proportional to.
"""

import numpy as np


def axis_window(position, length, kernel, stride, dilation, causal):
    """[(key position, table index)] for one query along one axis."""
    group = list(range(position % dilation, length, dilation))
    index = group.index(position)
    block = index - index % stride
    if causal:
        members = range(max(min(block + stride, len(group)) - kernel, 0), index + 1)
    else:
        first = min(max(block + stride // 2 - kernel // 2, 0), len(group) - kernel)
        members = range(first, first + kernel)
    return [(group[j], j - index + kernel - 1) for j in members]


def table_indices(grid, kernel_size, stride, dilation, is_causal):
    """[queries, keys]: the flat table index of each pair, or -1 where the key is not visible."""
    index = np.zeros((1, 1), np.int64)
    for axis in zip(grid, kernel_size, stride, dilation, is_causal, strict=True):
        length, kernel = axis[:2]
        own = np.full((length, length), -1)
        for position in range(length):
            for key, entry in axis_window(position, *axis):
                own[position, key] = entry
        outer, inner = index[:, None, :, None], own[None, :, None, :]
        index = np.where((outer < 0) | (inner < 0), -1, outer * (2 * kernel - 1) + inner)
        index = index.reshape(len(index) * length, -1)
    return index


def attention(inputs, window, scale, d_out, d_lse):
    """({name: value}, {name: size}) for out, lse, and "d_" + each input's name and "scale"."""
    x = {name: np.asarray(array).astype(np.float64) for name, array in inputs.items()}
    batch, *grid, heads, _ = x["query"].shape
    kv_heads = x["key"].shape[-2]
    index = table_indices(grid, **window)
    tokens = len(index)

    def flat(array):
        return np.asarray(array).astype(np.float64).reshape(batch, tokens, heads, -1)

    def with_additional(name):
        own = x[name].reshape(batch, tokens, kv_heads, -1)
        if f"additional_{name}s" in x:
            own = np.concatenate([own, x[f"additional_{name}s"]], 1)
        return np.repeat(own, heads // kv_heads, 2).swapaxes(1, 2)

    q, d_out, d_lse = (flat(array).swapaxes(1, 2) for array in (x["query"], d_out, d_lse))
    k, v = with_additional("key"), with_additional("value")
    logits = scale * q @ k.swapaxes(2, 3)
    bias = x["rpb"].reshape(heads, -1)[:, index] if "rpb" in x else 0.0
    logits[..., :tokens] += np.where(index < 0, -np.inf, bias)
    top = logits.max(-1, keepdims=True)
    empty = np.isneginf(top)
    weights = np.exp(logits - np.where(empty, 0, top))
    total = weights.sum(-1, keepdims=True) + empty
    weights /= total
    lse = top + np.log(total)

    def results(q, k, v, d_out, d_lse, scale, sign):
        out = weights @ v
        delta = (d_out * out).sum(-1, keepdims=True)
        d_logits = weights * (d_out @ v.swapaxes(2, 3) + sign * delta + d_lse)
        found = {
            "out": out.swapaxes(1, 2).reshape(batch, *grid, heads, -1),
            "d_query": (scale * d_logits @ k).swapaxes(1, 2).reshape(x["query"].shape),
            "d_scale": (d_logits * (q @ k.swapaxes(2, 3))).sum(),
        }
        columns = {
            "key": scale * d_logits.swapaxes(2, 3) @ q,
            "value": weights.swapaxes(2, 3) @ d_out,
        }
        for name, each_head in columns.items():
            summed = each_head.reshape(batch, kv_heads, -1, *each_head.shape[2:]).sum(2)
            summed = summed.swapaxes(1, 2)
            found[f"d_{name}"] = summed[:, :tokens].reshape(x[name].shape)
            found[f"d_additional_{name}s"] = summed[:, tokens:]
        if "rpb" in x:
            pairs = d_logits[..., :tokens].sum(0)[:, index >= 0]
            entries = [np.bincount(index[index >= 0], head, x["rpb"][0].size) for head in pairs]
            found["d_rpb"] = np.reshape(entries, x["rpb"].shape)
        return found

    values = results(q, k, v, d_out, d_lse, scale, -1)
    sizes = results(*map(np.abs, (q, k, v, d_out, d_lse, scale)), 1)
    values["lse"] = lse.swapaxes(1, 2).reshape(batch, *grid, heads)
    sizes["lse"] = 1 + np.abs(np.nan_to_num(values["lse"], neginf=0))
    return values, sizes
