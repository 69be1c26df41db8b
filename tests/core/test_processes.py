"""A grid and a sequence that are split over two `jax.distributed` processes."""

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
