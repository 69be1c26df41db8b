"""Runs benchmarks, and saves their figures in bench/results.

Without names it runs all that need a GPU. `python -m bench.pages` then makes the manual's pages.
"""

import argparse
import os
import sys

from bench import runner

parser = argparse.ArgumentParser("python -m bench", description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join([*runner.ON_A_GPU, *runner.ON_A_CPU]))
parser.add_argument("--only", default="", help="a regular expression for rows; saves nothing")
parser.add_argument("--resume", action="store_true", help="keep the rows of an interrupted run")
parser.add_argument(
    "--workers",
    type=int,
    default=min(os.cpu_count() or 1, 15),
    help="processes that compile side by side; each needs about 4 GB on the card",
)
options = parser.parse_args()
if unknown := set(options.names) - {*runner.ON_A_GPU, *runner.ON_A_CPU}:
    parser.error(f"there is no benchmark named {' or '.join(sorted(unknown))}")
names = options.names or runner.ON_A_GPU
sys.exit(0 if runner.run(names, options.workers, options.only, options.resume) else 1)
