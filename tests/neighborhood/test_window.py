"""Window arithmetic, exhaustively for short axes."""

import itertools

import numpy as np
import pytest

from jax_na._attention.patterns.axes import Axis
from tests import oracle
from tests.neighborhood.cases import Case


def visible(groups_list, length, dilation):
    mask = np.zeros((length, length), int)
    for groups in groups_list:
        for g, (i, (start, end)) in itertools.product(
            groups.numbers, enumerate(zip(groups.start, groups.end, strict=True))
        ):
            keys = np.arange(start, end) * dilation + g
            mask[i * dilation + g, keys % length if groups.wraps else keys] += 1
    return mask


@pytest.mark.parametrize(
    ("is_causal", "boundary"),
    [(True, "shift"), (False, "shift"), (False, "truncate"), (False, "circular")],
)
@pytest.mark.parametrize("length", range(1, 20))
def test_windows_and_their_transposes_match_the_definition(length, is_causal, boundary):
    for kernel in range(1, length + 1):
        for stride, dilation in itertools.product(
            range(1, kernel + 1), range(1, length // kernel + 1)
        ):
            if boundary == "circular" and length % dilation:
                continue
            window = Case((length,), kernel, stride, dilation, is_causal, boundary=boundary).window
            index = oracle.table_indices([length], **window)
            groups = Axis(length, kernel, stride, dilation, is_causal, boundary).groups()
            np.testing.assert_array_equal(visible(groups, length, dilation), index >= 0)
            transposed = [g.transposed() for g in groups]
            np.testing.assert_array_equal(visible(transposed, length, dilation), index.T >= 0)
            assert index.max() < 2 * kernel - 1


@pytest.mark.parametrize(
    ("axis", "starts"),
    [
        (Axis(7, 3), [0, 0, 1, 2, 3, 4, 4]),
        (Axis(7, 4), [0, 0, 0, 1, 2, 3, 3]),
        (Axis(7, 3, stride=3), [0, 0, 0, 3, 3, 3, 4]),
        (Axis(7, 3, stride=2, is_causal=True), [0, 0, 1, 1, 3, 3, 4]),
        (Axis(7, 4, boundary="truncate"), [0, 0, 0, 1, 2, 3, 4]),
        (Axis(7, 4, boundary="circular"), [-2, -1, 0, 1, 2, 3, 4]),
    ],
)
def test_worked_examples(axis, starts):
    assert axis.groups()[0].start.tolist() == starts
