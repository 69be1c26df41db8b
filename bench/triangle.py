"""Times triangle attention on the GPU, beside cuDNN and other peers' recorded times.

    python -m bench.triangle

Rewrites bench/results/triangle.json.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

import jax_na
from bench import report, timer
from bench.timer import PASSES
from jax_na._runtime import device

Row = dict[str, float]

# With a key mask on an H100 80GB HBM3, forward and in training.
CUEQUIVARIANCE = {384: (0.375, 2.14), 768: (2.84, 15.8)}
TOKAMAX = {384: (0.228, 1.34), 768: (1.25, 9.39)}
SIZES = (384, 768, 2048)
OTHERS = {
    "head size 16": (16, "bfloat16"),
    "head size 64": (64, "bfloat16"),
    "float32": (32, "float32"),
}


def cudnn_without_mask(query: Any, key: Any, value: Any, bias: Any, mask: Any) -> Any:
    given = (x[0] for x in (query, key, value, bias))
    return jax.nn.dot_product_attention(*given, implementation="cudnn")[None]


def measure(attend: Callable[..., Any], tokens: int, dim: int = 32, dtype: str = "bfloat16") -> Row:
    """Milliseconds, and megabytes of all arrays at the peak, with 4 heads."""
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 6)
    shapes = [(1, tokens, tokens, 4, dim)] * 3 + [(1, 1, 4, tokens, tokens)]
    inputs = [jax.random.normal(k, s, dtype) for k, s in zip(keys, shapes, strict=False)]
    mask = jax.random.bernoulli(keys[-1], 0.9, (1, tokens, tokens))
    return timer.both_passes(attend, inputs, [mask])


def tables(rows: dict[str, Row]) -> str:
    against = []
    for tokens, recorded in CUEQUIVARIANCE.items():
        for part, *theirs in zip(PASSES, recorded, TOKAMAX[tokens], strict=True):
            ours, cudnn = rows[str(tokens)][part], rows[f"{tokens}, cuDNN"][part]
            times = (f"{x:.3g}" for x in (ours, cudnn, *theirs))
            against.append([f"{tokens}, {part}", *times, f"{min(cudnn, *theirs) / ours:.2f}x"])
    every = [
        [name, *(f"{row[part]:.3g} | {row[f'{part}_mb']}" for part in PASSES)]
        for name, row in rows.items()
    ]
    return "\n\n".join(
        [
            "As many rows as tokens, and 4 heads of 32 unless stated. A random tenth of keys is "
            "hidden, except from cuDNN, which is `jax.nn.dot_product_attention`. cuEquivariance "
            "0.13 and the faster backend of Tokamax 0.0.17 were recorded on an H100 80GB HBM3. MB "
            "counts inputs, results and workspace.",
            report.table(
                "Against the peers",
                "Tokens | jax_na | cuDNN | cuEquivariance | Tokamax | Over the fastest",
                against,
            ),
            report.table("Time and memory", "Tokens | Forward | MB | Training | MB", every),
        ]
    )


def main() -> None:
    def on(route: Any) -> Callable[..., Any]:
        return functools.partial(jax_na.triangle_attention, implementation=route)

    rows = {str(tokens): measure(on("fused"), tokens) for tokens in SIZES}
    with device.as_if_sm80():
        rows |= {f"{tokens}, sm80 kernels": measure(on("fused"), tokens) for tokens in SIZES}
    rows |= {f"{n}, cuDNN": measure(cudnn_without_mask, n) for n in CUEQUIVARIANCE}
    rows |= {f"384, {name}": measure(on("fused"), 384, *other) for name, other in OTHERS.items()}
    rows |= {f'384, route "{route}"': measure(on(route), 384) for route in ("cudnn", "xla")}
    report.publish("triangle", rows, tables, save=True)


if __name__ == "__main__":
    main()
