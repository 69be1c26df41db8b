"""examples/hybrid.py."""

import os
import pathlib
import re
import subprocess
import sys


def test_it_learns_on_a_split_sequence_and_serves_the_same_logits():
    script = pathlib.Path(__file__).parents[1] / "examples" / "hybrid.py"
    command = [sys.executable, script, "--steps", "10"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    first, last = map(float, re.findall(r"([\d.]+) bits", printed))
    assert last < 0.75 * first
    count, error = re.search(r"Served, (\d+) documents .* within (\S+)\.", printed).groups()
    assert int(count) >= 2 and float(error) < 1e-4
