"""Has JAX 0.10 compile a loop of steps into one native function, as later versions do by themselves.

Otherwise each operation of a step is a task of its own, and one agent is about 30 times slower.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params

from bellman_jax.core.lookup import needs_hints

State = TypeVar("State")

# What that compiler is known to handle, under `vmap` too. Scatters, sorts and library calls make it fail.
_PLAIN = frozenset(
    """
    abs add and argmax bitcast_convert_type broadcast_in_dim clamp concatenate convert_element_type cos div
    dynamic_slice eq erf_inv exp floor gather ge gt integer_pow iota is_finite jit le log log1p lt max min mul ne
    neg not optimization_barrier or pad pow random_bits random_split random_unwrap random_wrap rem reshape rsqrt
    scan select_n shift_left shift_right_logical sign sin slice sqrt square squeeze stack sub tanh transpose while
    xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def _is_plain(jaxpr: Any) -> bool:
    return all(
        _is_lookup(equation)
        or (equation.primitive.name in _PLAIN and all(map(_is_plain, jaxprs_in_params(equation.params))))
        for equation in jaxpr.eqns
    )


def _is_lookup(equation: Any) -> bool:
    if equation.primitive.name != "custom_vmap_call":
        return False
    return "core/lookup.py" in equation.params["call"].jaxpr.debug_info.func_src_info.replace("\\", "/")


def _as_call(function: Callable[..., Any], **marks: str) -> Callable[..., Any]:
    """`function` as a call that XLA keeps, with these `marks`."""
    # A mark lands on whatever made a result, so no result may be an argument passed through.
    called = jax.jit(lambda *arguments: jax.tree.map(lax.optimization_barrier, function(*arguments)))
    return lambda *arguments: set_xla_metadata(called(*arguments), inlineable="false", **marks)


def _unknowable(constants: list[Any], leaves: list[Any]) -> tuple[list[Any], list[Any]]:
    """Its arguments. The random number, which changes nothing, keeps XLA from working the call out in advance."""
    always = lax.rng_uniform(np.float32(0), np.float32(1), ()) < 2
    return constants, [leaf if leaf.ndim else lax.select(always, leaf, jnp.zeros_like(leaf)) for leaf in leaves]


def _natively(loop: Callable[[State], State], state: State) -> State:
    if not needs_hints():
        return loop(state)
    leaves, structure = jax.tree.flatten(state)
    traced = jax.make_jaxpr(loop)(state)

    def run(constants: list[Any], leaves: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)

    if not _is_plain(traced.jaxpr):
        return jax.tree.unflatten(structure, run(traced.consts, leaves))
    # XLA gives its own small loops this mark, and aborts if a marked call leaves an argument unused. So
    # the call only hands them all to another, and none is a constant, which XLA would move inside.
    marked = _as_call(_as_call(run), xla_cpu_small_call="true")
    return jax.tree.unflatten(structure, marked(*_as_call(_unknowable)(traced.consts, leaves)))


def repeated(step: Callable[[State], State], state: State, count: int) -> State:
    """The state after `count` steps. Tables are carried flat, as they are written, or XLA may copy them."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)

    def flat(state: State) -> State:
        return jax.tree.map(lambda leaf: leaf.ravel() if leaf.ndim > 1 else leaf, state)

    def shaped(state: State) -> State:
        return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), state, shapes)

    def loop(state: State) -> State:
        return lax.scan(lambda state, _: (flat(step(shaped(state))), None), state, length=count)[0]

    return shaped(_natively(loop, flat(state)))
