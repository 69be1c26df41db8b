"""Which kernels a call lowers to, and what the refusals say. Needs no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, T4
from tests.delta.cases import CASES, Case, assert_close
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives, custom_calls


@pytest.mark.parametrize("card", [H100, A100], ids=lambda card: card.name)
@pytest.mark.parametrize(("batch_invariant", "forward"), [(False, "forward"), (True, "recurrence")])
def test_vmap_adds_no_call_to_training(card, batch_invariant, forward):
    case = CASES["packed"]
    given = jax.tree.map(
        lambda x: x[None].repeat(3, 0), (case.inputs("bfloat16"), case.cotangents("bfloat16"))
    )
    with device.assume_card(card):
        calls = custom_calls(
            jax.vmap(lambda *x: case.results(*x, batch_invariant=batch_invariant)), *given
        )
    names = ["terms"] * (forward == "forward") + [forward, "terms", "backward"]
    assert calls == [f"jax_na_delta_{name}" for name in names]


@pytest.mark.parametrize(
    ("case", "dtype", "card", "reason"),
    [
        (Case(9), "float32", H100, "float16 or bfloat16, and the inputs are float32"),
        (Case(9, key_dim=256), "float16", H100, "keys of at most 128"),
        (Case(9, value_dim=12), "float16", H100, "multiples of 8"),
        (Case(9), "float16", T4, "compute capability 7.5"),
    ],
)
def test_refusals(case, dtype, card, reason):
    with device.assume_card(card):
        (call,) = jax_na.explain(case.run, case.inputs(dtype))
        assert call.route == "xla"
        with pytest.raises(NotImplementedError, match=reason):
            case.run(case.inputs(dtype), implementation="fused")


# Routed to the kernels but compiled for a CPU, a call takes the same shards to the reference.
@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("offsets", [None, (0, 5, 70)])
def test_split_batch_and_heads_exchange_nothing(mode, offsets):
    case = Case(70, batch=1 if offsets else 2, key_heads=4, heads=8, offsets=offsets)
    mesh, batch = mesh_for(mode, (2, 4)), None if offsets else "a"
    by_token, by_state = (
        NamedSharding(mesh, P(batch, None, "b")),
        NamedSharding(mesh, P(batch, "b")),
    )
    given = case.inputs("float16"), case.cotangents("float16")
    layout = dict.fromkeys(given[0], by_token) | {"initial_state": by_state}
    placed = jax.device_put(given, (layout, (by_token, by_state)))
    with device.assume_card(H100):
        assert jax_na.explain(case.run, given[0]).calls[0].route == "fused"
        compiled = jax.jit(case.results).lower(*placed).compile()
    assert collectives(compiled) == []
    assert_close(compiled(*placed), case.expected(*given), "float16")


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_pool_split_by_heads_exchanges_nothing(mode):
    inputs = Case(1, batch=3, key_heads=2, heads=8).inputs("float16")
    pool = inputs.pop("initial_state")
    token = {name: x[:, 0] for name, x in inputs.items()}
    step = jax.jit(
        lambda x, pool: jax_na.gated_delta_rule_step(**x, pool=pool, slots=jnp.array([2, -1, 0]))
    )
    placed = jax.device_put((token, pool), NamedSharding(mesh_for(mode, (2,)), P(None, "a")))
    with device.assume_card(H100):
        assert custom_calls(step, token, pool) == ["jax_na_delta_step"]
        compiled = step.lower(*placed).compile()
    assert collectives(compiled) == []
    np.testing.assert_allclose(compiled(*placed)[1], step(token, pool)[1], atol=1e-6)
