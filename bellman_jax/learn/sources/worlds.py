"""Where experience comes from, as a learner sees it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.lookup import top
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.models.member import Faults


class Place(NamedTuple):
    """Where a learner stands: the `state` that it observes, and what else the world must remember."""

    state: Any
    hidden: Any = None


class Outcome(NamedTuple):
    """What follows an action. The reward has the model's own sign. A flag that can never be set is None."""

    place: Place
    reward: jax.Array
    ended: jax.Array | None
    cut: jax.Array | None = None


class World(abc.ABC):
    """A source of experience: a pytree from `core.pytrees`, whose methods are for one member.

    Attributes:
        num_states: S, or None if states are not numbered.
        can_end: whether an episode may end or be cut off, as far as shapes can tell.
    """

    num_states: int | None
    num_actions: int
    discount: jax.Array
    minimize: bool
    can_end: bool

    @property
    def dtype(self) -> np.dtype:
        """The float type to learn in."""
        return self.discount.dtype

    @property
    def sign(self) -> int:
        """Learners maximise the reward times this."""
        return -1 if self.minimize else 1

    def prepared(self) -> Self:
        """The world once all that a member works out before its first step is known."""
        return self

    @abc.abstractmethod
    def restart(self, place: Place | None, noise: Noise) -> Place:
        """The start of an episode, after one that stopped at `place`."""

    @abc.abstractmethod
    def step(self, place: Place, action: jax.Array, noise: Noise) -> Outcome:
        """Takes an allowed action."""

    def offered(self, state: Any) -> jax.Array | None:
        """The source's own [A] mask, if it has one."""
        return None

    def is_terminal(self, state: Any) -> jax.Array:
        """Whether nothing more is earned in `state`. By default that is where no action is offered."""
        flags = self.offered(state)
        return jnp.asarray(False) if flags is None else ~top(flags)

    def allowed(self, state: Any) -> jax.Array:
        """[A] flags of the actions that can be taken. A terminal state allows action 0."""
        if (flags := self.offered(state)) is None:
            return jnp.ones(self.num_actions, bool)
        return flags | (self.is_terminal(state) & (np.arange(self.num_actions) == 0))

    def dictated(self, place: Place, action: jax.Array) -> jax.Array:
        """The action that is taken when the learner wants `action`."""
        return action

    def in_every_state(self, function: Callable[[jax.Array], Any]) -> Any:
        """The results of `function` for all numbered states."""
        assert self.num_states is not None
        return jax.vmap(function)(jnp.arange(self.num_states, dtype=np.int32))

    def allowed_table(self) -> jax.Array:
        """The [S, A] flags of `allowed`."""
        return self.in_every_state(self.allowed)

    def terminal_table(self) -> jax.Array:
        """The [S] flags of `is_terminal`."""
        return self.in_every_state(self.is_terminal)

    def learnable(self) -> tuple[jax.Array, jax.Array]:
        """The allowed pairs and the terminal states, as far as a table can learn them."""
        return self.allowed_table(), self.terminal_table()

    def at_terminals(self, fill: float | jax.Array, table: jax.Array) -> jax.Array:
        """`table` [S, ...] with `fill` for the terminal states."""
        return jnp.where(jnp.expand_dims(self.terminal_table(), range(1, table.ndim)), fill, table)

    def faults(self) -> Faults:
        """Where the source is invalid."""
        return {}

    def step_faults(self, place: Place, outcome: Outcome) -> Faults:
        """Faults that show only when a step is taken."""
        return {}
