"""The terms of a pass for its mask and score functions, and the arrays that those read."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.flash import expressions, records
from jax_na._attention.backends.cuda.flash.records import Term
from jax_na._attention.backends.cuda.flash.values import Placement, Summing, placements
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.records import EXACT_SUM_BINS, ExactSums
from jax_na._attention.functions import nodes
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.functions.remains import ARGUMENTS
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Address
from jax_na._transform.folding import sum_to
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_MOST_ARRAYS = 32  # more would not pay: each costs every pair a read
_LARGEST_COUNTERS = 1 << 30  # bytes
_VALUES_OF_A_COUNTER = 24  # in base 2


def why_not(problem: Problem, values: Operands) -> str | None:
    """Returns why the kernels cannot take the functions in this pass."""
    for role, function in problem.functions.by_role.items():
        reason = expressions.why_not(expressions.program_of(function))
        if not reason and role == "score":
            reason = expressions.why_not(_score_program(problem))
        if reason:
            return f"{ARGUMENTS[role]} {reason}, which the kernels do not"
    if (count := len(problem.functions.values)) > _MOST_ARRAYS:
        return f"the functions read {count} arrays for each pair, and the kernels {_MOST_ARRAYS}"
    for name, own in placements(problem).items():
        x = values[name]
        is_exact = own.summing is Summing.BY_ATOMICS
        if x.size // x.shape[-1] * own.length >= 2**31 or (
            is_exact and 8 * EXACT_SUM_BINS * x.size > _LARGEST_COUNTERS
        ):
            task = "sum the gradient of" if is_exact else "index"
            return f"a function gathers from {x.size} entries, too many for the kernels to {task}"
    return None


def _noted(problem: Problem) -> dict[str, str]:
    """Returns the values whose slopes the pass needs, each with the type that delivers them."""
    if problem.kind is Pass.TANGENT:
        return {name: f"t_{name}" for name in placements(problem) if name in problem.varied}
    return {name: name for name, x in placements(problem).items() if x.summing is not Summing.NONE}


def _score_program(problem: Problem) -> expressions.Program:
    assert problem.functions.score
    varied = None if problem.kind is Pass.FORWARD else frozenset(_noted(problem))
    return expressions.program_of(problem.functions.score, varied)


@dataclasses.dataclass(frozen=True)
class Sums:
    """Where the kernel sums the gradient of one value."""

    rows: Address | None = None
    exact: ExactSums | None = None
    shrink: float = 1


class FunctionTerms:
    def __init__(self, call: Call, problem: Problem, values: Operands, tangents: Operands) -> None:
        self.call, self.problem, self.values, self.tangents = call, problem, values, tangents
        self.sums: dict[str, Sums] = {}

    def __iter__(self) -> Iterator[Term]:
        problem = self.problem
        for role, function in problem.functions.by_role.items():
            name = f"Users{role.title()}"
            read = [x for x in nodes.inputs_of(function) if x != nodes.SCORE]
            arrays = {x: self._array(x, self.values[x], placements(problem)[x]) for x in read}
            if role == "score":
                noted = _noted(problem)
                for own in noted if problem.kind is Pass.TANGENT else ():
                    unstaged = placements(problem)[own]._replace(is_staged=False)
                    arrays[noted[own]] = self._array(noted[own], self.tangents[own], unstaged)
                approximates = problem.element.bytes == 2
                text = expressions.score_struct(name, _score_program(problem), noted, approximates)
                header, first = "score_function", [name, str(problem.functions.only_adds).lower()]
            else:
                text = expressions.mask_struct(name, expressions.program_of(function))
                header, first = "mask_function", [name]
            kind = f"{header.title().replace('_', '')}<{', '.join([*first, *arrays])}>"
            aliases = "".join(alias for alias, _ in arrays.values())
            yield Term(header, kind, {x: own for x, (_, own) in arrays.items()}, aliases + text)

    def _array(self, name: str, x: Array, own: Placement) -> tuple[str, records.ValueArray]:
        """Returns the value's type and its record. The kernels take its heads before its tokens."""
        x = x.reshape(len(x), -1, *x.shape[-2:]).swapaxes(1, 2).astype(own.dtype)
        x = jnp.pad(x, [(0, 0)] * 3 + [(0, own.length - x.shape[3])])
        (batch, heads, tokens, length), sums = x.shape, self.sums.get(name)
        summing = own.summing if sums else Summing.NONE
        settings = (
            f"&TermArguments::{name}",
            expressions.stored_type(x.dtype),
            f"Owner::k{OWNERS[own.name].title()}",
            str(own.is_staged).lower(),
            str(length * (own.is_staged or summing in (Summing.IN_BINS, Summing.BY_PRODUCTS))),
            f"Summing::{summing.value}",
        )
        steps = heads * tokens * length * (batch > 1), tokens * length * (heads > 1)
        address, sums = self.call.read(x, x.dtype), sums or Sums()
        fields: Any = *steps, tokens, length, self._rows, sums.shrink, sums.exact
        return f"using {name} = Value<{', '.join(settings)}>;\n", records.ValueArray(
            address, sums.rows, *fields
        )

    @property
    def _rows(self) -> int:
        return math.prod(self.problem.lengths(a)[0] for a in range(3))

    def start_sums(self, exact_sums: Callable[[int], ExactSums]) -> None:
        """Makes room for the gradients that this pass gives."""
        problem, batch = self.problem, self.problem.batch * self.problem.copies
        for name in _noted(problem):
            x, own = self.values[name], placements(problem)[name]
            if own.summing is Summing.BY_ATOMICS:
                pairs = (
                    batch
                    * problem.heads
                    * math.prod(math.prod(problem.lengths(a)) for a in range(3))
                )
                pairs //= x.size // x.shape[-1]
                lost = max((pairs - 1).bit_length() - _VALUES_OF_A_COUNTER, 0)
                self.sums[name] = Sums(
                    exact=exact_sums(x.size // x.shape[-1] * own.length), shrink=2.0**-lost
                )
            else:
                shape = batch, problem.row_heads // problem.copies, self._rows, own.length
                zeroed = problem.rows_are_keys and problem.hides_keys
                self.sums[name] = Sums(self.call.write(Shape(shape, jnp.float32), zeroed))

    def gradients(self, result: Callable[[Any], Array]) -> Operands:
        """`result` gives the array behind an address or behind exact sums."""
        found = {}
        for name, sums in self.sums.items():
            x, length = self.values[name], placements(self.problem)[name].length
            layout = len(x), x.shape[-2], math.prod(x.shape[1:-2]), length
            if sums.exact:
                total = result(sums.exact).reshape(layout) / sums.shrink
            else:
                total = sum_to(layout, result(sums.rows))
            found[name] = total[..., : x.shape[-1]].swapaxes(1, 2).reshape(x.shape).astype(x.dtype)
        return found
