"""A user's function as a pytree: a fixed program, and the arrays that it reads.

A function is traced when its model is built. A later change to what it closes over cannot reach that model,
and two models with the same program share their compiled code.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import common_batch
from bellman_jax.core.pytrees import Batch, array, boxed, is_concrete, pytree, static
from bellman_jax.core.split import as_local

INDEX = jax.ShapeDtypeStruct((), np.int32)


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr, which is compared by a digest of its text. `ranks` count each output's own axes."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    digest: str
    ranks: tuple[int, ...]


@pytree
class Traced:
    """A function of a model's member.

    Attributes:
        inputs: what the function closes over, then the arrays among its parameters.
        position: [..., n] where a member lies along the n batch axes of the function's outputs, if they have any.
    """

    inputs: tuple[Any, ...]
    position: jax.Array | None = array(rank=1)
    program: Program = static()

    @staticmethod
    def of(
        function: Callable[..., Sequence[jax.Array]], params: Any, arguments: Sequence[Any], ranks: tuple[int, ...]
    ) -> "Traced":
        """`function(params, *arguments)`, for arguments of these shapes. What is no array or float stays static."""
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        with jax.ensure_compile_time_eval():
            arrays = {
                place: _on_device(leaf)
                for place, leaf in enumerate(leaves)
                if isinstance(leaf, jax.Array | np.ndarray | np.floating | float)
            }

        def flat(given: dict[int, jax.Array], *arguments: jax.Array) -> Sequence[jax.Array]:
            return function(
                structure.unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)]), *arguments
            )

        # A GPU's default product keeps 10 bits of a float32. On a CPU, asking for more only costs time.
        with jax.default_matmul_precision("default" if jax.default_backend() == "cpu" else "highest"):
            closed = jax.make_jaxpr(flat)(arrays, *arguments)
        with jax.ensure_compile_time_eval():
            closure = [_on_device(leaf) for leaf in closed.consts]
        inputs = [*closure, *arrays.values()]
        shapes = {
            f"result {place + 1}": output.shape[: output.ndim - rank]
            for place, (output, rank) in enumerate(zip(closed.out_avals, ranks, strict=True))
        }
        batch = common_batch(shapes)
        position = jax.device_put(np.moveaxis(np.indices(batch, np.int32), 0, -1)) if batch else None
        return Traced(tuple(boxed(leaf.ndim)(leaf) for leaf in inputs), position, _program(closed, ranks))

    def __call__(self, *arguments: jax.Array) -> list[jax.Array]:
        """One member's outputs."""
        from jax.extend import core  # Slow to import.

        inputs = zip([*(box.entries for box in self.inputs), *arguments], self.program.jaxpr.in_avals, strict=True)
        # A model's floats are cast when it meets wider values, and the program keeps its own types.
        cast = [given if given.dtype == kind.dtype else given.astype(kind.dtype) for given, kind in inputs]
        outputs = core.jaxpr_as_fun(self.program.jaxpr)(*map(as_local, cast))
        return [self._own(jnp.asarray(output), rank) for output, rank in zip(outputs, self.program.ranks, strict=True)]

    def _own(self, output: jax.Array, rank: int) -> jax.Array:
        for back, size in zip(range(output.ndim - rank, 0, -1), output.shape, strict=False):
            index = jnp.asarray(self.position)[-back] if size > 1 else 0
            output = lax.dynamic_index_in_dim(output, index, keepdims=False, allow_negative_indices=False)
        return output

    def output(self, place: int) -> Any:
        """The type of an output."""
        return self.program.jaxpr.out_avals[place]

    def fixed(self, place: int, *arguments: Any) -> "Traced | None":
        """A concrete single member that gives the same output at `place` as every member, if there is one."""
        batch = Batch(self)
        is_open = [
            bool(own) or not is_concrete(leaf) for leaf, own in zip(batch.leaves, batch.leaf_shapes, strict=True)
        ]
        if not any(is_open):
            return self
        with jax.ensure_compile_time_eval():
            leaves = [
                jnp.zeros(leaf.shape[len(own) :], leaf.dtype) if opens else leaf
                for leaf, own, opens in zip(batch.leaves, batch.leaf_shapes, is_open, strict=True)
            ]

        def output(leaves: list[jax.Array], *arguments: jax.Array) -> jax.Array:
            return batch.structure.unflatten(leaves)(*arguments)[place]

        # `vmap` refuses to leave an output unmapped if it depends on a mapped input.
        axes = [0 if opens else None for opens in is_open]
        mapped = [
            leaf if axis is None else jax.ShapeDtypeStruct((2, *leaf.shape), leaf.dtype)
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        try:
            jax.eval_shape(jax.vmap(output, (axes, *[None] * len(arguments)), None), mapped, *arguments)
        except ValueError:
            return None
        return batch.structure.unflatten(leaves)

    def roundings(self) -> int:
        """The most roundings between the first argument and the output, for a function that only adds and scales it."""
        jaxpr = self.program.jaxpr.jaxpr
        return _roundings(jaxpr, [jaxpr.invars[len(self.inputs)]])


def _on_device(leaf: Any) -> jax.Array:
    """A copy that later writes cannot reach. `jnp.array` would compile a program for each shape."""
    if isinstance(leaf, jax.Array):
        return jnp.asarray(leaf)  # A derivative's tracer may hold a bare Python float.
    return jax.device_put(leaf if isinstance(leaf, float) else np.array(leaf))


def _program(closed: Any, ranks: tuple[int, ...]) -> Program:
    """The program that takes what `closed` closes over as arguments, and so holds no array or tracer of a user."""
    jaxpr, split = closed.jaxpr, len(closed.consts)
    types = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
    opened = jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, inputs[:split], *inputs[split:]), keep_unused=True)
    traced = opened.trace(*(jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type) for kind in types))
    # The jaxpr's text shows derivative rules, and the lowered text the constants of inner functions.
    text = str(traced.jaxpr) + traced.lower().as_text()
    return Program(traced.jaxpr, hashlib.sha256(text.encode()).hexdigest(), ranks)


def _roundings(jaxpr: Any, sources: Sequence[Any]) -> int:
    """The longest chain of roundings from any of the `sources` to an output."""
    from jax.extend import core

    depth = dict.fromkeys(sources, 0)
    for step in jaxpr.eqns:
        if reached := [depth[var] for var in step.invars if not isinstance(var, core.Literal) and var in depth]:
            inner = [_roundings(part, part.invars) for part in core.jaxprs_in_params(step.params)]
            own = sum(inner) * step.params.get("length", 1) if inner else _terms(step)
            depth |= dict.fromkeys(step.outvars, max(reached) + own)
    return max([0, *(depth.get(var, 0) for var in jaxpr.outvars if not isinstance(var, core.Literal))])


def _terms(step: Any) -> int:
    """The most roundings that one operation puts on a term, whatever order it sums in."""
    shapes, options = [var.aval.shape for var in step.invars], step.params
    match step.primitive.name:
        case "dot_general":
            return math.prod(shapes[0][axis] for axis in options["dimension_numbers"][0][0])
        case "reduce_sum":
            return math.prod(shapes[0][axis] for axis in options["axes"])
        case "cumsum":
            return shapes[0][options["axis"]]
        case "reduce_window_sum":
            return math.prod(options["window_dimensions"])
        case "conv_general_dilated":
            return min(map(math.prod, shapes))
        case "scatter-add":
            return math.prod(shapes[1][:-1])
        case name:
            return int(name in ("add", "add_any", "sub", "mul", "div", "convert_element_type"))
