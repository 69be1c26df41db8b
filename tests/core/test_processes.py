"""Several processes: they lower a call alike, and split a grid and a sequence between them."""

import os
import socket
import subprocess
import sys

WORKER = """
import itertools, sys
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from tests.closeness import assert_close
from tests.dense import cases as dense
from tests.neighborhood.cases import Case
from tests.programs import collectives

cases = [
    Case((24, 7), (7, 3), dilation=(2, 1), additional=2),
    dense.Case(queries=24, is_causal=True, segments="runs", sinks=True),
    dense.Case(queries=24, window=(5, 2), segments="runs", sinks=True),
]
for case, axis_type in itertools.product(cases, (AxisType.Auto, AxisType.Explicit)):
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    expected = case.expected(inputs, cotangents)
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,))

    def place(x):
        sharding = NamedSharding(mesh, P(None, "rows") if x.shape[1:2] == (24,) else P())
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    placed = jax.tree.map(place, (inputs, cotangents))
    compiled = jax.jit(lambda *x: case.results(*x, "fused")).lower(*placed).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"collective-permute", "all-reduce"}
    for name, x in compiled(*placed).items():
        for shard in x.addressable_shards:
            own = expected.arranged(lambda found: {name: found[name][shard.index]})
            assert_close({name: shard.data}, own, "float32")
print("checked", len(x.addressable_shards), "of", jax.device_count())
"""


def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    settings |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(number)],
            env=settings,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        for worker in workers:
            assert "checked 2 of 4" in worker.communicate(timeout=240)[0]
            assert worker.returncode == 0
    finally:
        for worker in workers:
            worker.kill()


LOWERING = """
import hashlib, jax
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.dense.cases import BANDS, Case
from tests.neighborhood.test_other_grids import CASES
from tests.programs import lowered_text

on_cudnn = Case(bias="1HTS", query_lengths=(1, 2), key_lengths=(3, 4), segments="runs")
cases = [(CASES[name], None) for name in ("frames_with_slots", "upsampling_with_an_rpb")]
for case, route in [*cases, (BANDS["everything"], None), (on_cudnn, "cudnn")]:
    with device.assume_card(H100):
        given = case.inputs("bfloat16"), case.cotangents("bfloat16")
        text = lowered_text(lambda *x: case.results(*x, route), *given)
    print(hashlib.sha256(text.encode()).hexdigest())
"""


def test_a_program_does_not_depend_on_the_hash_seed():
    def lowered(seed):
        settings = os.environ | {"PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, "-c", LOWERING], env=settings)

    assert lowered("1") == lowered("2") == lowered("3")
