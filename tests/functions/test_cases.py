"""Every case with functions or lists, on every backend that takes it, in all three directions."""

import pytest

from tests.backends import BACKENDS
from tests.functions.cases import CASES
from tests.functions.reference import check


def runs():
    """The cases take a backend's dtypes in turn."""
    for number, (label, case) in enumerate(CASES.items()):
        for name in (
            "xla",
            "sm90",
            "sm80",
            *["cpu"] * (case.kernels is None or case.has_only_lists),
        ):
            dtypes, marks = BACKENDS[name][2:]
            dtype = dtypes[number % len(dtypes)]
            yield pytest.param(case, name, dtype, id=f"{label}-{name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("case", "backend", "dtype"), list(runs()))
def test_case(case, backend, dtype):
    check(case, backend, dtype, with_tangents=backend != "cpu")  # whose tangents are those of xla
