"""Attention and its gradients in float64 NumPy, straight from the definition.

Imports nothing from jax_na.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    values: dict
    # The sum of the magnitudes of the terms behind each element. Rounding errors grow with it.
    sizes: dict
    # Takes a function that rounds, and gives the values of a run that rounds after every step.
    plain: Callable

    def arranged(self, arrange):
        """`arrange` maps each dictionary of results to another."""
        values, sizes = arrange(self.values), arrange(self.sizes)
        return Expected(values, sizes, lambda rounded: arrange(self.plain(rounded)))


def exact(x):
    return x


def axis_slots(position, length, kernel, stride, dilation, causal, boundary, offset=0):
    """Along one axis: one query's first slot, and the members of its dilation group that it sees.

    Both are counted before any wrapping.
    """
    size, index = len(range(position % dilation, length, dilation)), position // dilation
    block = (index + offset) // stride * stride - offset
    first = block + stride // 2 - kernel // 2
    if causal:
        end = min(block + stride, size)
        first, size = max(end - kernel, 0), end if causal == "block" else index + 1
    elif boundary == "shift":
        first = max(min(first, size - kernel), 0)
    if boundary == "circular":
        # Of a group that is shorter than the window, each member is seen once, as near as can be.
        starts = range(first, first + max(kernel - size, 0) + 1)
        start = min(starts, key=lambda start: abs(index - size // 2 - start))
        return first, range(start, start + min(kernel, size))
    return first, range(max(first, 0), min(first + kernel, size))


def axis_window(position, length, kernel, stride, dilation, *rest):
    """[(key position, table index, slot)] for one query along one axis."""
    index, group = divmod(position, dilation)
    first, members = axis_slots(position, length, kernel, stride, dilation, *rest)
    size = len(range(group, length, dilation))
    return [(j % size * dilation + group, j - index + kernel - 1, j - first) for j in members]


def table_indices(grid, **window):
    """[queries, keys]: the flat table index of each pair, or -1 where the key is not visible."""
    return _pair_indices(grid, **window, of_slots=False)


def slot_indices(grid, **window):
    """The same for the flat slot."""
    return _pair_indices(grid, **window, of_slots=True)


def _pair_indices(
    grid,
    kernel_size,
    stride,
    dilation,
    is_causal,
    boundary,
    of_slots,
    block_offset=(0, 0, 0),
    lengths=None,
):
    """`lengths` are those of an item that does not fill the grid."""
    index, window = np.zeros((1, 1), np.int64), (kernel_size, stride, dilation, is_causal, boundary)
    for length, *axis in zip(
        grid, grid if lengths is None else lengths, *window, block_offset, strict=False
    ):
        size = axis[1] if of_slots else 2 * axis[1] - 1
        own = np.full((length, length), -1)
        for position in range(axis[0]):
            for key, entry, slot in axis_window(position, *axis):
                own[position, key] = slot if of_slots else entry
        outer, inner = index[:, None, :, None], own[None, :, None, :]
        index = np.where((outer < 0) | (inner < 0), -1, outer * size + inner)
        index = index.reshape(len(index) * length, -1)
    return index


def slots_to_pairs(x, rows, window, slots=None):
    """[batch, heads, queries, keys] from what broadcasts to [*rows, *kernel_size].

    `slots` is [batch or 1, queries, keys], if the queries are not the whole grid.
    """
    batch, *grid, heads = rows
    slots = (slot_indices(grid, **window)[None] if slots is None else slots)[:, None]
    x = np.broadcast_to(x, (*rows, *window["kernel_size"])).reshape(
        batch, slots.shape[2], heads, -1
    )
    return np.where(slots < 0, 0, np.take_along_axis(x.swapaxes(1, 2), slots, -1))


def pairs_to_slots(x, rows, window, empty=0.0, slots=None):
    """The other way."""
    batch, *grid, heads = rows
    slots = slot_indices(grid, **window)[None] if slots is None else slots
    slots = np.broadcast_to(slots, (batch, *slots.shape[1:]))
    item, query, key = np.nonzero(slots >= 0)
    found = np.full((batch, heads, slots.shape[1], np.prod(window["kernel_size"])), empty)
    found[item, :, query, slots[item, query, key]] = x[item, :, query, key]
    return found.swapaxes(1, 2).reshape(*rows, *window["kernel_size"])


def attention(
    inputs,
    window,
    scale,
    d_out,
    d_lse,
    key_mask=None,
    mask=None,
    additional_key_mask=None,
    kept=1.0,
    cap=None,
    tangents=None,
    positions=None,
    grid_lengths=None,
):
    """`Expected` for out, lse, and "d_" + each input's name and "scale".

    `kept` [batch, heads, queries, keys] multiplies the weights. With `tangents` of all inputs,
    there are also "t_out" and "t_lse". `positions` [batch, queries] names the token of the keys'
    grid whose window each query takes, if that is not its own.
    """
    x = {name: _float64(array) for name, array in inputs.items()}
    rows, grid = x["query"].shape[:-1], x["key"].shape[1:-2]
    batch, heads, tokens = rows[0], rows[-1], int(np.prod(grid))

    def of_items(indices):
        """[batch or 1, queries, keys]"""
        if grid_lengths is None:
            return indices(grid, **window)[positions]
        own = (
            [slice(None)] * batch
            if positions is None
            else np.broadcast_to(positions, (batch, positions.shape[1]))
        )
        return np.stack(
            [
                indices(grid, **window, lengths=n)[at]
                for n, at in zip(grid_lengths, own, strict=True)
            ]
        )

    index = of_items(table_indices)
    slots = of_items(slot_indices) if "bias" in x or mask is not None else None
    inside = (index >= 0).any(-1) | (grid_lengths is None)

    def as_dense(x, hidden):
        flat = {n: x[n].reshape(batch, -1, *x[n].shape[-2:]) for n in ("query", "key", "value")}
        rpb = x["rpb"].reshape(heads, -1)[:, index].swapaxes(0, 1) if "rpb" in x else 0
        bias = np.where(index[:, None] < 0, hidden, rpb)
        if "bias" in x:
            bias = bias + slots_to_pairs(x["bias"], rows, window, slots)
        if mask is not None:
            bias = np.where(slots_to_pairs(mask, rows, window, slots), bias, hidden)
        if key_mask is not None:
            bias = np.where(key_mask.reshape(batch, 1, 1, tokens), bias, hidden)
        if "additional_keys" in x:
            for name in ("key", "value"):
                flat[name] = np.concatenate([flat[name], x[f"additional_{name}s"]], 1)
            bias = np.concatenate(
                [bias, np.zeros((*bias.shape[:-1], x["additional_keys"].shape[1]))], -1
            )
        if additional_key_mask is not None:
            shown = np.pad(additional_key_mask, [(0, 0), (tokens, 0)], constant_values=True)
            bias = np.where(shown[:, None, None], bias, hidden)
        return flat | {
            "bias": np.where(inside[:, None, :, None], bias, hidden),
            "sinks": x.get("sinks"),
        }

    def arrange(found):
        for name in found.keys() & {"lse", "t_lse"}:
            found[name] = np.where(inside[..., None], found[name], -np.inf if name == "lse" else 0)
        for name in found.keys() & {"out", "lse", "t_out", "t_lse"}:
            found[name] = found[name].reshape(*rows, *found[name].shape[3:])
        found["d_query"] = found["d_query"].reshape(x["query"].shape)
        for name in ("key", "value"):
            found[f"d_additional_{name}s"] = found[f"d_{name}"][:, tokens:]
            found[f"d_{name}"] = found[f"d_{name}"][:, :tokens].reshape(x[name].shape)
        if "rpb" in x:
            each = np.broadcast_to(index, (batch, *index.shape[1:]))
            pairs = found["d_logits"][..., :tokens].swapaxes(0, 1)[:, each >= 0]
            entries = [np.bincount(each[each >= 0], head, x["rpb"][0].size) for head in pairs]
            found["d_rpb"] = np.reshape(entries, x["rpb"].shape)
        if "bias" in x:
            full = pairs_to_slots(found["d_logits"], rows, window, slots=slots)
            shape = (1,) * (full.ndim - x["bias"].ndim) + x["bias"].shape
            shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
            found["d_bias"] = full.sum(shared).reshape(x["bias"].shape)
        return found

    d_lse = _float64(d_lse).reshape(batch, -1, heads) * inside[..., None]
    given = {"scale": scale, "d_out": d_out, "d_lse": d_lse, "kept": kept, "cap": cap}
    if tangents:
        given["tangents"] = as_dense({name: _float64(t) for name, t in tangents.items()}, 0)
    return _attention(**as_dense(x, -np.inf), **given).arranged(arrange)


def dense_attention(
    inputs,
    scale,
    d_out,
    d_lse,
    mask=None,
    key_mask=None,
    is_causal=False,
    local_window_size=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    query_offset=None,
    segment_ids=None,
    key_segment_ids=None,
    kept=1.0,
    cap=None,
    tangents=None,
):
    """The same for `dot_product_attention`. A bias has four axes."""
    x = {name: _float64(array) for name, array in inputs.items()}
    batch, queries, heads, _ = x["query"].shape
    seen = np.ones((batch, heads, queries, x["key"].shape[1]), bool) & (
        True if mask is None else mask
    )
    if key_mask is not None:
        seen &= key_mask[:, None, None]
    offsets = np.broadcast_to(0 if query_offset is None else query_offset, batch).tolist()
    for b, offset in enumerate(offsets):
        ahead = np.arange(seen.shape[3]) - np.arange(queries)[:, None] - offset
        if is_causal:
            seen[b] &= ahead <= 0
        if local_window_size is not None:
            left, right = map(int, local_window_size)
            seen[b] &= (-left <= ahead) & (ahead <= right)
        if segment_ids is not None:
            of_keys = segment_ids if key_segment_ids is None else key_segment_ids
            seen[b] &= np.equal.outer(segment_ids[b], of_keys[b])
        if query_seq_lengths is not None:
            seen[b, :, query_seq_lengths[b] :] = False
        if key_value_seq_lengths is not None:
            seen[b, :, :, key_value_seq_lengths[b] :] = False

    bias = np.where(seen, x.get("bias", 0), -np.inf)

    def arrange(found):
        if "bias" in x:
            shared = tuple(axis for axis, size in enumerate(x["bias"].shape) if size == 1)
            found["d_bias"] = found["d_logits"].sum(shared, keepdims=True)
        return found

    given = {"kept": kept, "cap": cap, "sinks": x.get("sinks")}
    if tangents:
        given["tangents"] = {name: _float64(t) for name, t in tangents.items()}
    vectors = x["query"], x["key"], x["value"]
    return _attention(*vectors, bias, scale, d_out, d_lse, **given).arranged(arrange)


def indexed_attention(
    inputs, neighbors, scale, d_out, d_lse, additional_key_mask=None, kept=1.0, cap=None
):
    """The same for `indexed_attention`. `kept` is as in `attention`, and a bias has four axes.

    A key that a list names several times is one key whose weight is the sum of those entries'.
    """
    x = {name: _float64(array) for name, array in inputs.items()}
    (batch, queries, heads, _), keys = x["query"].shape, x["key"].shape[1]
    full = (batch, queries, heads, neighbors.shape[2])
    named = np.broadcast_to(neighbors[:, :, None], full)
    named = np.where((named >= 0) & (named < keys), named, keys)
    item, query, head, _ = np.indices(full, sparse=True)
    pairs, terms = (item, head, query, named), np.broadcast_to(x.get("bias", 0.0), full)
    summed = np.full((batch, heads, queries, keys + 1), -np.inf)
    np.logaddexp.at(summed, pairs, terms)
    bias, key, value = summed[..., :keys], x["key"], x["value"]
    if "additional_keys" in x:
        key, value = (np.concatenate([x[n], x[f"additional_{n}s"]], 1) for n in ("key", "value"))
        shown = True if additional_key_mask is None else additional_key_mask[:, None, None]
        more = np.where(shown, np.zeros((*bias.shape[:3], key.shape[1] - keys)), -np.inf)
        bias = np.concatenate([bias, more], 3)

    def arrange(found):
        for name in ("key", "value"):
            found[f"d_{name}"], found[f"d_additional_{name}s"] = np.split(
                found[f"d_{name}"], [keys], 1
            )
        if "bias" in x:
            of_keys = np.pad(found["d_logits"][..., :keys], [(0, 0)] * 3 + [(0, 1)])
            each = of_keys[pairs] * np.exp(terms - np.nan_to_num(summed[pairs], neginf=0))
            found["d_bias"] = each.sum(
                tuple(np.flatnonzero(np.array(x["bias"].shape) == 1)), keepdims=True
            )
        return found

    given = scale, d_out, d_lse, kept, cap, x.get("sinks")
    return _attention(x["query"], key, value, bias, *given).arranged(arrange)


def triangle_attention(inputs, mask, scale, d_out):
    """The same for `triangle_attention`."""
    x = {name: _float64(array) for name, array in inputs.items()}
    shape, d_out = x["value"].shape, _float64(d_out)
    mask = np.ones(shape[:3], bool) if mask is None else mask
    empty = ~mask.any(-1)[..., None, None, None]
    # Equal weights come from zero logits, which a zero query gives without a gradient to the key.
    flat = {"query": np.where(empty, 0, x["query"]), "key": np.where(empty, 0, x["key"])}
    flat["bias"] = np.where(empty, 0, np.where(mask[:, :, None, None], x["bias"], -np.inf))
    flat |= {"value": x["value"], "d_out": d_out, "d_lse": np.zeros(shape[:-1])}
    flat = {name: a.reshape(-1, *a.shape[2:]) for name, a in flat.items()}

    def arrange(found):
        for name in ("out", "d_query", "d_key", "d_value", "d_logits"):
            found[name] = found[name].reshape(*shape[:2], *found[name].shape[1:])
        found["d_bias"] = np.where(empty, 0, found["d_logits"]).sum(1, keepdims=True)
        return found

    return _attention(**flat, scale=scale).arranged(arrange)


def _float64(array):
    return np.asarray(array).astype(np.float64)


def _attention(
    query, key, value, bias, scale, d_out, d_lse, kept=1.0, cap=None, sinks=None, tangents=None
):
    """On [batch, tokens, heads, dim], with a bias that is -inf where a key is hidden."""
    batch, queries, heads, _ = query.shape
    kv_heads = key.shape[2]
    q, d_out, d_lse = (
        _float64(x).reshape(batch, queries, heads, -1).swapaxes(1, 2) for x in (query, d_out, d_lse)
    )

    def by_query_head(x):
        return np.repeat(x, heads // x.shape[2], 2).swapaxes(1, 2)

    k, v = by_query_head(key), by_query_head(value)
    products = scale * q @ k.mT

    def capped(x):
        return x if cap is None else cap * np.tanh(x / cap)

    def slopes(x):
        return 1 if cap is None else 1 - np.tanh(x / cap) ** 2

    def softmax(logits):
        """The last weight is the sink's."""
        last = np.full(heads, -np.inf) if sinks is None else sinks
        last = np.broadcast_to(last[:, None, None], (*logits.shape[:-1], 1))
        logits = np.concatenate([logits, last], -1)
        top = logits.max(-1, keepdims=True)
        empty = np.isneginf(top)
        weights = np.exp(logits - np.where(empty, 0, top))
        total = weights.sum(-1, keepdims=True) + empty
        return weights / total, (top + np.log(total))[..., 0].swapaxes(1, 2)

    def over_groups(x):
        return x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2).swapaxes(1, 2)

    def results(weights, lse, slope, q, k, v, d_out, d_lse, scale, sign=-1, rounded=exact):
        weights, of_sinks = weights[..., :-1], weights[..., -1:]
        used = rounded(weights * kept)
        out = rounded(used @ v)
        delta = (d_out * out).sum(-1, keepdims=True)
        d_logits = rounded(weights * (rounded(d_out @ v.mT) * kept + sign * delta + d_lse))
        d_products = d_logits if cap is None else rounded(d_logits * slope)
        pulled = d_products @ k
        found = {
            "out": out.swapaxes(1, 2),
            "lse": lse,
            "d_logits": d_logits,
            "d_query": rounded(scale * pulled).swapaxes(1, 2),
            "d_key": rounded(over_groups(scale * d_products.mT @ q)),
            "d_value": rounded(over_groups(used.mT @ d_out)),
            "d_sinks": rounded(of_sinks * (sign * delta + d_lse)).sum((0, 2, 3)),
            "d_scale": (pulled * q).sum(),
        }
        if not tangents:
            return found
        t = {n: np.abs(x) if sign > 0 else x for n, x in tangents.items() if x is not None}
        t_q, t_k, t_v = (by_query_head(t[name]) for name in ("query", "key", "value"))
        t_logits = slope * scale * rounded(t_q @ k.mT + q @ t_k.mT) + t.get("bias", 0)
        t_lse = (weights * t_logits).sum(-1, keepdims=True)
        t_lse += of_sinks * t.get("sinks", np.zeros(heads))[:, None, None]
        t_out = rounded(weights * kept * (t_logits + sign * t_lse)) @ v + used @ t_v
        return found | {
            "t_out": rounded(t_out).swapaxes(1, 2),
            "t_lse": t_lse[..., 0].swapaxes(1, 2),
        }

    def plain(rounded):
        x = rounded(products)
        return results(*softmax(capped(x) + bias), slopes(x), *given, rounded=rounded)

    given, (weights, lse) = (q, k, v, d_out, d_lse, scale), softmax(capped(products) + bias)
    lse_size = 1 + np.abs(np.nan_to_num(lse, neginf=0))
    return Expected(
        results(weights, lse, slopes(products), *given),
        results(weights, lse_size, 1, *map(np.abs, given), sign=1),
        plain,
    )
