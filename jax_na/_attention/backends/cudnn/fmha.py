"""XLA's custom calls for cuDNN's fused attention, on heads-last arrays.

Their configuration is internal to XLA. tests/dense/test_lowering.py compares it with JAX's own.
"""

import dataclasses
import json
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._runtime.custom_call import call_kernel

Array = jax.Array
Shape = jax.ShapeDtypeStruct

# Each product's contracted axes, left and right, and the axis of the heads on the left.
_FORWARD_PRODUCTS = {"bmm1": (3, 3, 2), "bmm2": (3, 1, 1)}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": (2, 1, 1),
    "bmm1_grad_gemm2": (3, 1, 1),
    "bmm2_grad_gemm1": (2, 1, 1),
    "bmm2_grad_gemm2": (3, 3, 2),
}
# Results are declared heads-first but laid out heads-last, which makes the transpose free.
_HEADS_LAST = (0, 2, 1, 3)


@dataclasses.dataclass(frozen=True)
class Fmha:
    """One attention problem in the form that cuDNN takes."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    lengths: tuple[Array, ...]  # of queries and keys, or empty
    scale: float
    is_causal: bool
    window: int  # keys up to and including the query's own; 0 for all

    def forward(self, with_lse: bool) -> tuple[Array, Array | None]:
        """The output, and the log-sum-exp [batch, heads, queries]."""
        batch, queries, heads, _ = self.query.shape
        lse = [Shape((batch, heads, queries), jnp.float32)] * with_lse
        operands = self.query, self.key, self.value, *self._bias, *self.lengths
        out, *rest = self._call("", _FORWARD_PRODUCTS, [self.query], lse, operands)
        return out, rest[0] if with_lse else None

    def backward(self, out: Array, lse: Array, d_out: Array, with_bias: bool) -> list[Array]:
        """The gradients of query, key, value and, if asked for, the bias.

        All have the query's dtype: cuDNN writes the bias's gradient in it, whatever is declared.
        """
        vectors = [self.query, self.key, self.value]
        d_bias = [Shape(bias.shape, out.dtype) for bias in self._bias if with_bias]
        operands = *vectors, lse, d_out, *self._bias, out, *self.lengths
        return self._call("Backward", _BACKWARD_PRODUCTS, vectors, d_bias, operands)

    def backward_on_even_lengths(
        self, out: Array, lse: Array, d_out: Array, with_bias: bool
    ) -> list[Array]:
        """Like `backward`, but pads odd lengths with a query or key that the bias hides."""

        def pad(x: Array, *axes: int, fill: float = 0) -> Array:
            widths = [(0, size % 2 * (axis in axes)) for axis, size in enumerate(x.shape)]
            return jnp.pad(x, widths, constant_values=fill)

        originals = [self.query, self.key, self.value, *self._bias]
        query, key, value = (pad(x, 1) for x in originals[:3])
        bias = pad(originals[3], 2, 3, fill=-jnp.inf)
        even = dataclasses.replace(self, query=query, key=key, value=value, bias=bias)
        found = even.backward(pad(out, 1), pad(lse, 2), pad(d_out, 1), with_bias)
        pairs = zip(found, originals, strict=False)
        return [gradient[tuple(map(slice, x.shape))] for gradient, x in pairs]

    @property
    def _bias(self) -> list[Array]:
        return [] if self.bias is None else [self.bias]

    def _call(
        self,
        suffix: str,
        products: dict[str, tuple[int, int, int]],
        results_like: Sequence[Array],
        other_results: Sequence[Shape],
        operands: Sequence[Array],
    ) -> list[Array]:
        vectors = [Shape([x.shape[i] for i in _HEADS_LAST], x.dtype) for x in results_like]
        workspace = Shape((0,), jnp.uint8)  # XLA resizes it
        results = call_kernel(
            f"__cudnn$fmha{'ScaleBias' if self._bias else ''}Softmax{suffix}",
            [*vectors, *other_results, workspace],
            *operands,
            options={
                "output_layouts": [_HEADS_LAST] * len(vectors) + [None] * (len(other_results) + 1),
                "custom_call_api_version": 2,
                "legacy_backend_config": self._configuration(products),
            },
        )
        heads_first, others = results[: len(vectors)], results[len(vectors) : -1]
        return [x.transpose(_HEADS_LAST) for x in heads_first] + others

    def _configuration(self, products: dict[str, tuple[int, int, int]]) -> str:
        batch, queries, heads, _ = self.query.shape
        masks = ["PADDING"] * bool(self.lengths) + ["CAUSAL"] * self.is_causal
        configuration = {
            "algorithm": {
                "math_type": "TENSOR_OP_MATH",
                "tuning_knobs": {"17": 1, "24": 0},
                "is_cudnn_frontend": True,
                "workspace_size": 0,
            },
            "fmha_scale": self.scale,
            "intermediate_tensor_shape": {
                "element_type": "BF16" if self.query.dtype == jnp.bfloat16 else "F16",
                "dimensions": [batch, heads, queries, self.key.shape[1]],
                "layout": {"minor_to_major": [3, 2, 1, 0]},
                "is_dynamic_dimension": [False] * 4,
            },
            "is_flash_attention": True,
            "mask_type": "_".join(masks) or "NO_MASK",
            "sliding_window_length": self.window,
            "max_seg_per_batch": 1,
        }
        for name, (left, right, left_heads) in products.items():
            configuration[f"{name}_dot_dimension_numbers"] = {
                "lhs_contracting_dimensions": [left],
                "rhs_contracting_dimensions": [right],
                "lhs_batch_dimensions": [0, left_heads],
                "rhs_batch_dimensions": [0, 2],
            }
        return json.dumps({"cudnn_fmha_backend_config": configuration})
