"""The workloads. A row's first contender is the one that its target is about."""

import dataclasses
from collections.abc import Callable
from functools import partial

from benchmarks import problems
from benchmarks.contenders import Contender


@dataclasses.dataclass(frozen=True)
class Row:
    """`count` members from `make(count)`. `target` is the fastest peer's time over ours, if there is one."""

    name: str
    make: Callable[[int], problems.Problem]
    count: int
    target: float | None
    contenders: tuple[Contender, ...]


_DIRECT = Contender("bellman_jax", "ours:direct")
_JIT = Contender("bellman_jax, jit", "ours:under_jit")
_VMAP = Contender("bellman_jax, jit of vmap", "ours:under_jit_and_vmap")
_QUANTECON = Contender("QuantEcon", "loops:quantecon", "quantecon", thinning=16)
_MDPSOLVER = Contender("MDPSolver", "loops:mdpsolver", "mdpsolver", thinning=64, single_use=True)
_TOOLBOX = Contender("pymdptoolbox", "loops:pymdptoolbox", "mdptoolbox", thinning=128, single_use=True)
_JAXDP = Contender("jaxdp", "vmapped:jaxdp", "jaxdp", thinning=128)
_TEXTBOOK = Contender("textbook JAX", "vmapped:textbook", thinning=128)

_BATCH = (_DIRECT, _JIT, _VMAP, _QUANTECON, _MDPSOLVER, _TOOLBOX, _JAXDP, _TEXTBOOK)
# pymdptoolbox and jaxdp would need a dense table.
_LARGE = (_DIRECT, _JIT, _QUANTECON, _MDPSOLVER, _TEXTBOOK)
_FROM_NUMPY = (
    dataclasses.replace(_DIRECT, variants="ours:from_numpy"),
    dataclasses.replace(_QUANTECON, variants="loops:quantecon_from_numpy"),
)
_DENSE = partial(problems.dense, states=64, actions=8, discount=0.99)

ROWS = {
    row.name: row
    for row in (
        Row("dense-batch", _DENSE, 4096, 10, _BATCH),
        Row("dense-numpy", _DENSE, 4096, 5, _FROM_NUMPY),
        Row(
            "garnet-batch",
            partial(problems.garnet, states=256, actions=8, successors=5, discount=0.99),
            4096,
            30,
            _BATCH,
        ),
        Row("maze-batch", partial(problems.maze, side=32, discount=0.999), 256, 12, _BATCH),
        Row(
            "garnet-large",
            partial(problems.garnet, states=200_000, actions=8, successors=5, discount=0.99),
            1,
            4,
            _LARGE,
        ),
        Row("maze-large", partial(problems.maze, side=256, discount=0.999), 1, 5, _LARGE),
        Row("small", partial(problems.dense, states=10, actions=4, discount=0.95), 1, 1, (*_LARGE, _TOOLBOX, _JAXDP)),
    )
}
