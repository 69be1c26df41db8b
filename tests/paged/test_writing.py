"""`write_pages` puts each sequence's new tokens at its end, and touches nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests.paged.cases import FLOAT8

POOL = np.full((6, 16, 2, 8), -1, "float32")
TABLE = np.int32([[4, 1], [99, -1], [0, 5]])


def _tokens(*shape):
    return np.random.default_rng(0).standard_normal((*shape, 2, 8)).astype("float32")


def test_a_batch_with_padding():
    tokens, expected = _tokens(3, 3), POOL.copy()
    expected[4, 15], expected[1, :2], expected[0, :2] = tokens[0, 0], tokens[0, 1:], tokens[2, 1:]
    np.testing.assert_array_equal(jax_na.write_pages(POOL, tokens, TABLE, [18, 0, 2]), expected)


def test_a_packed_row():
    tokens, expected = _tokens(1, 7), POOL.copy()
    expected[4, 8], expected[5, 12:] = tokens[0, 0], tokens[0, 1:5]
    found = jax_na.write_pages(POOL, tokens, TABLE, [9, 30, 32], cu_seqlens=[0, 1, 1, 5])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("lengths", [[33, 1, -5], [2**31 - 1, 17, -(2**31)]])
def test_what_leaves_the_pool_is_refused_if_known_and_dropped_if_traced(lengths):
    given = POOL, _tokens(3, 1), TABLE, np.int32(lengths)
    np.testing.assert_array_equal(jax.jit(jax_na.write_pages)(*given), POOL)
    with pytest.raises(ValueError, match="lengths is"):
        jax_na.write_pages(*given)
    with pytest.raises(ValueError, match=r"page_table\[1, 1\] is -1"):
        jax_na.write_pages(*given[:3], [1, 17, 1])


def test_float8_is_scaled_and_saturates():
    tokens = np.float32([1e9, -np.inf, 3, np.nan, 0, 0, 0, 0]) * np.ones((1, 1, 2, 1), "float32")
    scale = np.float32([0.5, 4])
    found = jax_na.write_pages(POOL.astype(FLOAT8), tokens, [[2]], [1], scale=scale)
    expected = [[448, -448, 6, np.nan], [448, -448, 0.75, np.nan]]
    np.testing.assert_array_equal(np.float32(found)[2, 0, :, :4], expected)


@pytest.mark.parametrize("dtype", ["bfloat16", FLOAT8])
@pytest.mark.parametrize(
    "_", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_donated_pool_is_never_copied(dtype, _):
    def step(pool, new, table, lengths):
        pool = jax_na.write_pages(pool, new, table, lengths)
        return pool, jax_na.paged_attention(new, pool, pool, table, lengths)

    pool = jax.ShapeDtypeStruct((20000, 16, 2, 32), dtype)
    new = jnp.zeros((3, 1, 2, 32), "bfloat16" if dtype == FLOAT8 else dtype)
    compiled = jax.jit(step, donate_argnums=0).lower(pool, new, TABLE, TABLE[:, 0]).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < pool.size / 8 < memory.alias_size_in_bytes


@pytest.mark.cpu
def test_heads_stay_sharded():
    mesh, spec = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]), jax.P(None, None, "x")
    expected = jax_na.write_pages(POOL, _tokens(3, 3), TABLE, [18, 0, 2])
    with jax.set_mesh(mesh):
        given = jax.device_put((POOL, _tokens(3, 3)), spec)
        found = jax.jit(jax_na.write_pages)(*given, TABLE, np.int32([18, 0, 2]))
    assert found.sharding.is_equivalent_to(given[0].sharding, 4)
    np.testing.assert_array_equal(found, expected)


def test_tokens_of_another_size():
    with pytest.raises(ValueError, match="head sizes must be equal"):
        jax_na.write_pages(POOL, _tokens(3, 1)[..., :4], TABLE, [1, 0, 1])
