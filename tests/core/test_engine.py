"""The engine's contract with its backends."""

import pytest

from jax_na._attention import routing
from jax_na._attention.backends.cpu.backend import Cpu
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.backends.cudnn.window import Cudnn
from jax_na._attention.patterns.window import Window
from tests.closeness import check
from tests.neighborhood.cases import Case


def restricted(backend, direction, used):
    class Restricted(backend):
        def why_not(self, operands, wanted):
            if direction != ("backward" if wanted else "forward"):
                return f"it has only a {direction}"
            return super().why_not(operands, wanted)

        def forward(self, *given):
            used.append((direction, "forward"))
            found = super().forward(*given)
            if found.lse is None or found.lse_remainder is not None:
                return found
            return found._replace(lse_remainder=0 * found.lse, remainder=0 * found.out)  # for cuDNN

        def backward(self, *given):
            used.append((direction, "backward"))
            return super().backward(*given)

    return Restricted


def rank(backends, monkeypatch):
    for direction in ("forward", "backward"):
        ranks = [routing.Rank("fused", {Window: backend}) for backend in backends]
        monkeypatch.setitem(routing.RANKING, direction, ranks)


@pytest.mark.parametrize(
    ("first", "second", "length"),
    [
        pytest.param(Cpu, Cpu, 37, marks=pytest.mark.cpu),
        pytest.param(Cudnn, Cuda, 38, marks=pytest.mark.gpu),
        pytest.param(Cuda, Cudnn, 39, marks=pytest.mark.gpu),
    ],
)
def test_the_backward_of_one_backend_follows_the_forward_of_another(
    first, second, length, monkeypatch
):
    """Each case has a length of its own, so that jit reuses no other's program."""
    used = []
    kinds = restricted(first, "forward", used), restricted(second, "backward", used)
    rank(kinds, monkeypatch)
    check(Case((length,), length), "fused", "bfloat16")
    assert set(used) == {("forward", "forward"), ("backward", "backward")}


@pytest.mark.cpu
def test_a_route_must_have_both_directions(monkeypatch):
    rank([restricted(Cpu, "forward", [])], monkeypatch)
    case = Case((36,), 5)
    with pytest.raises(NotImplementedError, match="it has only a forward"):
        case.attend(case.inputs("float32"), "fused")


@pytest.mark.cpu
def test_a_backend_is_not_given_a_term_that_it_does_not_list(monkeypatch):
    monkeypatch.setattr(Cpu, "terms", Cpu.terms - {"rpb"})
    case = Case((36,), 5)
    with pytest.raises(NotImplementedError, match="kernels take no rpb"):
        case.attend(case.inputs("float32"), "fused")
