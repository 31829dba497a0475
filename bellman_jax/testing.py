"""Assertions for any operator on arrays, such as a Bellman operator of your own.

They try seeded pairs of inputs, so they can refute a property but not prove it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bellman_jax.core.inputs import ArrayLike, float_dtype, to_device

Operator = Callable[[ArrayLike], ArrayLike]

# Differences within this many roundings of the operator's inputs and outputs are forgiven.
_ROUNDINGS = 32


def assert_contraction(
    operator: Operator, like: ArrayLike, modulus: ArrayLike, *, trials: int = 60, seed: int = 0
) -> None:
    """Asserts `max|operator(x) - operator(y)| <= modulus * max|x - y|`.

    >>> import bellman_jax as bj
    >>> mdp = bj.problems.forest(discount=0.9)
    >>> bj.testing.assert_contraction(lambda value: bj.bellman(mdp, value), [0.0, 0.0, 0.0], 0.9)

    Args:
        operator: maps an array to an array.
        like: an input. Trials have its shape and dtype, and lie around it at many scales.
        modulus: the claimed modulus. Its axes, if any, are the leading batch axes of `like`.
        trials: the number of pairs.
        seed: seeds the pairs.
    """
    modulus = np.asarray(modulus, float)
    if np.shape(like)[: modulus.ndim] != modulus.shape:
        raise ValueError(f"the shape of modulus, {modulus.shape}, must begin that of like, {np.shape(like)}")
    for step, change, slack in _trials(operator, like, trials, seed, upward=False):
        before = np.abs(step).reshape(*modulus.shape, -1).max(-1)
        after = (np.abs(change) - slack).reshape(*modulus.shape, -1).max(-1)
        if (is_over := after > modulus * before).any():
            member = np.unravel_index(is_over.argmax(), is_over.shape)
            where = f" in batch member {tuple(map(int, member))}" if member else ""
            raise AssertionError(
                f"not a contraction of modulus {modulus[member]:g}{where}: inputs {before[member]:.6g} apart "
                f"gave outputs {after[member]:.6g} apart"
            )


def assert_monotone(operator: Operator, like: ArrayLike, *, trials: int = 60, seed: int = 0) -> None:
    """Asserts that `x <= y` gives `operator(x) <= operator(y)`, entry by entry.

    The arguments are those of `assert_contraction`.
    """
    for _, change, slack in _trials(operator, like, trials, seed, upward=True):
        if (has_fallen := change < -slack).any():
            entry = tuple(map(int, np.unravel_index(has_fallen.argmax(), has_fallen.shape)))
            raise AssertionError(f"not monotone: raising the input lowered output {entry} by {-change[entry]:.6g}")


def _trials(
    operator: Operator, like: ArrayLike, trials: int, seed: int, upward: bool
) -> Iterator[tuple[np.ndarray, ...]]:
    """For each pair: the step between its inputs, the change in the output, and what rounding can explain."""
    if trials < 1:
        raise ValueError(f"trials must be at least 1; got {trials}")
    rng, dtype, center = np.random.default_rng(seed), float_dtype(like), np.asarray(like, float)
    center = np.where(np.isfinite(center), center, 0)
    for trial in range(trials):
        scale = 10.0 ** rng.uniform(-2, 3)
        x = center + scale * rng.normal(size=center.shape)
        # A constant step attains a Bellman operator's modulus; a lone one exposes a negative weight.
        lone = np.arange(x.size).reshape(x.shape) == rng.integers(x.size)
        step = scale * (np.ones(x.shape), rng.normal(size=x.shape), rng.choice([-1, 1], x.shape), lone)[trial % 4]
        inputs = [to_device(np.asarray(point), dtype) for point in (x, x + (np.abs(step) if upward else step))]
        outputs = [np.asarray(operator(point)) for point in inputs]
        roundoff = max(np.finfo(dtype).eps, np.finfo(float_dtype(outputs[0])).eps)
        x, y, before, after = (np.asarray(array, float) for array in (*inputs, *outputs))
        if np.isnan(before).any() or np.isnan(after).any():
            raise AssertionError("the operator gave NaN for a finite input")
        # A forbidden action holds the same infinity on both sides.
        change = np.subtract(after, before, out=np.zeros_like(after), where=after != before)
        size = max(np.abs(x).max(), np.abs(y).max()) + np.where(np.isfinite(before), np.abs(before), 0)
        yield y - x, change, _ROUNDINGS * roundoff * size
