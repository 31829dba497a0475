"""The distributions whose projection is timed."""

from typing import NamedTuple

import numpy as np

NUM_ATOMS = 51


class Targets(NamedTuple):
    """What a C51 update projects."""

    values: np.ndarray
    probabilities: np.ndarray
    atoms: np.ndarray


def c51_targets(count: int) -> Targets:
    """Flat Dirichlet probabilities on atoms from -10 to 10, discounted by 0.99 and shifted by a normal reward."""
    atoms = np.linspace(-10, 10, NUM_ATOMS)
    values = np.random.default_rng(0).normal(size=(count, 1)) + 0.99 * atoms
    probabilities = np.random.default_rng(1).dirichlet(np.ones(NUM_ATOMS), count)
    return Targets(*(field.astype(np.float32) for field in (values, probabilities, atoms)))
