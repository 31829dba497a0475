"""The two forms in which a learner holds one return distribution, in the model's own sign."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import barrier
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import SHORT_AXIS, row_sum
from bellman_jax.distributional.backups.covering import support
from bellman_jax.distributional.backups.quantile import midpoints
from bellman_jax.distributional.distributions import Categorical, Distribution, Quantiles
from bellman_jax.distributional.learners.losses import categorical_loss, quantile_loss
from bellman_jax.distributional.projection import BAD_ATOMS, as_atoms, onto, screened
from bellman_jax.learn.agents.episodes import Source, Step
from bellman_jax.learn.engine.settings import Number
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults


class Target(NamedTuple):
    """The return `reward + discount * following`, where `following` is one distribution of a head."""

    reward: jax.Array
    discount: jax.Array
    following: jax.Array

    @staticmethod
    def of(world: World, step: Step, following: jax.Array) -> "Target":
        """The target of a step. Nothing follows an end."""
        return Target(world.sign * step.reward, jnp.where(step.ended, 0, world.discount), following)


class Head(abc.ABC):
    """A pytree from `core.pytrees`. A distribution is an array's last axis, of `size` numbers."""

    size: int | None

    @abc.abstractmethod
    def nothing(self, dtype: jnp.dtype) -> jax.Array:
        """A return of 0."""

    @abc.abstractmethod
    def mean(self, table: jax.Array) -> jax.Array:
        """The mean of each distribution."""

    @abc.abstractmethod
    def direction(self, current: jax.Array, target: Target) -> jax.Array:
        """The change that a step size of 1 makes to one distribution in a table."""

    @abc.abstractmethod
    def loss(self, outputs: jax.Array, target: Target) -> jax.Array:
        """The loss of a network's `outputs` for one action."""

    @abc.abstractmethod
    def published(self, world: World, table: jax.Array, allowed: jax.Array) -> Distribution:
        """The distributions [S, size] or [S, A, size] as a user gets them."""

    def of_outputs(self, outputs: jax.Array) -> jax.Array:
        """The distributions that a network's outputs stand for."""
        return outputs

    def faults(self) -> Faults:
        """Whether the head's own arguments are invalid."""
        return {}


@pytree
class CategoricalHead(Head):
    """Probabilities on fixed atoms. A network gives their logits."""

    atoms: jax.Array = array(rank=1)

    size = property(lambda self: self.atoms.shape[-1])

    def nothing(self, dtype: jnp.dtype) -> jax.Array:
        return onto(jnp.zeros(1, dtype), jnp.ones(1, dtype), self.atoms)

    def mean(self, table: jax.Array) -> jax.Array:
        return row_sum(table * jnp.broadcast_to(self.atoms, table.shape))

    def direction(self, current: jax.Array, target: Target) -> jax.Array:
        # Normalised, or the rounding of the total mass would add up over the steps.
        following = target.following / row_sum(target.following)
        return onto(target.reward + target.discount * self.atoms, following, self.atoms) - current

    def loss(self, outputs: jax.Array, target: Target) -> jax.Array:
        return categorical_loss(outputs, self.atoms, *target)

    def published(self, world: World, table: jax.Array, allowed: jax.Array) -> Categorical:
        nothing = jnp.broadcast_to(self.nothing(table.dtype), table.shape)
        table = world.at_terminals(nothing, jnp.where(allowed[..., None], table, 0))
        return Categorical(table, self.atoms, inner_axes=table.ndim - 1, minimize=world.minimize)

    def of_outputs(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def faults(self) -> Faults:
        return {BAD_ATOMS: screened(self.atoms)[1]}


def categorical_head(source: Source, world: World, atoms: ArrayLike) -> CategoricalHead:
    """The head that a user's `atoms` stand for. A model without reward noise has a default."""
    if atoms is not None:
        return CategoricalHead(as_atoms(atoms, world.dtype))
    if not isinstance(source, MDP) or getattr(world, "reward_noise", None) is not None:
        raise TypeError("pass atoms=: only an MDP without reward_noise says how large its returns can be")
    return CategoricalHead(support(source))


@pytree
class QuantileHead(Head):
    """Equally likely quantiles. A network sets their number by its outputs."""

    size: int | None = static()
    huber: Number | None = None

    def nothing(self, dtype: jnp.dtype) -> jax.Array:
        return jnp.zeros(self.size, dtype)

    def mean(self, table: jax.Array) -> jax.Array:
        return row_sum(table) / table.shape[-1]

    def direction(self, current: jax.Array, target: Target) -> jax.Array:
        points, current = barrier(target.reward + target.discount * target.following), barrier(current)

        def count(below: jax.Array, point: jax.Array) -> tuple[jax.Array, None]:
            return jnp.where(point < current, below + 1, below), None

        # One point at a time, a CPU never stores the N × N comparisons.
        below = lax.scan(count, jnp.zeros_like(current), points, unroll=SHORT_AXIS)[0]
        return midpoints(len(current), current.dtype) - below / len(current)

    def loss(self, outputs: jax.Array, target: Target) -> jax.Array:
        return quantile_loss(outputs, *target, 0.0 if self.huber is None else self.huber.value)

    def published(self, world: World, table: jax.Array, allowed: jax.Array) -> Quantiles:
        table = world.at_terminals(0, jnp.where(allowed[..., None], table, -world.sign * jnp.inf))
        return Quantiles(table, minimize=world.minimize)
