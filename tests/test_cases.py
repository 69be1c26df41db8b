"""Every case of every attention function, on every backend, against the float64 oracle."""

import dataclasses

import pytest

from tests.backends import BACKENDS, check, within_reach
from tests.dense import cases as dense
from tests.neighborhood import cases as neighborhood
from tests.triangle import cases as triangle

CASES = {
    f"{function}-{name}": case
    for function, cases in {
        "dense": dense.CASES | dense.MORE_CASES,
        "band": dense.BANDS,
        "bias": dense.WITH_A_BIAS,
        "neighborhood": neighborhood.CASES,
        "triangle": triangle.CASES,
    }.items()
    for name, case in cases.items()
}
NO_BOX_FITS = "neighborhood-1d_circular_whole"  # every box would straddle its seam


def runs():
    """A case runs in two of a backend's dtypes, or in one on cuDNN, on a CPU, and if it is cut."""
    for number, (label, whole) in enumerate(CASES.items()):
        for name, backend in BACKENDS.items():
            case = within_reach(whole, name)
            if case is None or (label, backend.kernels) == (NO_BOX_FITS, "flash"):
                continue
            count = 1 if case != whole or name in ("cpu", "cudnn") else 2
            dtypes = (backend.dtypes[(number + n) % len(backend.dtypes)] for n in range(count))
            for n, dtype in enumerate(dict.fromkeys(dtypes)):
                # The flash kernels have other blocks without an rpb.
                drops_rpb = n and backend.kernels == "flash" and hasattr(case, "table")
                own = dataclasses.replace(case, table=False) if drops_rpb else case
                yield pytest.param(
                    own, name, dtype, id=f"{label}-{name}-{dtype}", marks=backend.marks
                )


@pytest.mark.parametrize(("case", "backend", "dtype"), list(runs()))
def test_case(case, backend, dtype):
    check(case, backend, dtype)
