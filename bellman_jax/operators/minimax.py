"""Action rules for two players, of whom the first maximises and the opponent minimises.

Finding their play is costly, so a solver asks for it once a sweep and keeps the rule that is `given` it.
"""

import copy
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import row_max, row_sum, take_action, unit_roundoff
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.chains import Chain
from bellman_jax.models.member import Member
from bellman_jax.operators.choice import Choice
from bellman_jax.operators.rules import Greedy, Rule, best_action
from bellman_jax.operators.simplex import MatrixGame, Strategies, against, duality_gap, equilibrium, pure_payoffs

# A duality gap of up to this many times its own rounding counts as rounding.
_GAP_ALLOWANCE = 3


class TwoPlayers(Rule):
    """What the rules of games share. Once `given` a play, a rule speaks of that play whatever q is."""

    _play: Any = None

    def given(self, play: Any) -> Self:
        rule = copy.copy(self)
        rule._play = play
        return rule

    def _at(self, q: jax.Array) -> Any:
        return self.play(q) if self._play is None else self._play


@pytree
class Moves:
    """The [S] actions of whoever moves."""

    action: jax.Array = array(rank=1)


class Alternating(TwoPlayers):
    """In each state one player takes the action that is best for them."""

    def __init__(self, member: Member, opponent_turn: jax.Array) -> None:
        super().__init__(member)
        self._opponent_turn = opponent_turn

    def _for_mover(self, q: jax.Array) -> jax.Array:
        return jnp.where(self._opponent_turn[:, None] & self.member.allowed, -q, q)

    def play(self, q: jax.Array) -> Moves:
        return Moves(best_action(self._for_mover(q)))

    def reply(self, best: Moves, held: Moves) -> Moves:
        """The opponent's `best` moves, with the first player's `held` ones."""
        return Moves(jnp.where(self._opponent_turn, best.action, held.action))

    def best(self, q: jax.Array) -> jax.Array:
        return self._at(q).action

    def value(self, q: jax.Array) -> jax.Array:
        return take_action(q, self.best(q))

    def policy(self, q: jax.Array) -> None:
        return None

    def chain(self, q: jax.Array) -> Chain:
        return self.member.chain_of_action(self.best(q))

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        return Greedy(self.member).error(self._for_mover(q), q_roundings)

    def marked(self, advantage: jax.Array) -> jax.Array:
        return jnp.where(self._opponent_turn[:, None] & ~self.member.allowed, jnp.inf, advantage)


class Minimax(TwoPlayers):
    """Both players move at once, with mixed strategies (Shapley 1953). The model's action `a·B + b` is a pair."""

    def __init__(self, member: Member, num_opponent_actions: int) -> None:
        super().__init__(member)
        self._shape = (len(member.reward), -1, num_opponent_actions)
        self._allowed = member.allowed.reshape(self._shape)
        self._rows, self._columns = self._allowed.any(2), self._allowed.any(1)
        lone = self._rows[:, :, None] & self._columns[:, None] & ~self._allowed
        self.faults = {"lone infinity": lone.reshape(member.reward.shape)}

    def _games(self, q: jax.Array) -> MatrixGame:
        return MatrixGame(jnp.where(self._allowed, q.reshape(self._shape), 0), self._rows, self._columns)

    def play(self, q: jax.Array) -> Strategies:
        return over_batch(equilibrium, self._games(lax.stop_gradient(q)))

    def estimate(self, q: jax.Array) -> jax.Array:
        """The number nearest 0 between the two players' pure security levels."""
        secured, conceded = map(row_max, pure_payoffs(self._games(q)))
        return jnp.clip(0, secured, -conceded)

    def value(self, q: jax.Array) -> jax.Array:
        return _value(self._games(q).payoff, self._at(q))

    def policy(self, q: jax.Array) -> jax.Array:
        policy, opponent_policy = _probabilities(self._games(q).payoff, self._at(q))
        return (policy[:, :, None] * opponent_policy[:, None]).reshape(q.shape)

    def chain(self, q: jax.Array) -> Chain:
        return self.member.chain_of_policy(self.policy(q))

    def _gap(self, q: jax.Array, q_roundings: int) -> tuple[jax.Array, jax.Array]:
        error = self.member.reward_error
        return duality_gap(
            self._games(q), self._at(q), q_roundings, None if error is None else error.reshape(self._shape)
        )

    def error(self, q: jax.Array, q_roundings: int) -> jax.Array:
        """The game's value and the play's payoff both lie between those of the best replies."""
        return (2 + _GAP_ALLOWANCE) * self._gap(q, q_roundings)[1] + unit_roundoff(q.dtype) * jnp.abs(self.value(q))

    def shortfall(self, q: jax.Array) -> jax.Array:
        gap, rounding = self._gap(q, 0)
        return jnp.maximum(gap - _GAP_ALLOWANCE * rounding, 0)

    def marked(self, advantage: jax.Array) -> jax.Array:
        is_opponents = self._rows[:, :, None] & ~self._columns[:, None]
        return jnp.where(is_opponents.reshape(advantage.shape), jnp.inf, advantage)


@jax.custom_jvp
def _value(payoff: jax.Array, play: Strategies) -> jax.Array:
    return row_sum(play.policy * against(payoff, play.opponent_policy))


@_value.defjvp
def _value_jvp(primals: tuple[jax.Array, Strategies], tangents: tuple[jax.Array, Any]) -> tuple[jax.Array, jax.Array]:
    """By the envelope theorem, the strategies' own change is of second order."""
    policy, opponent_policy = _probabilities(*primals)
    return _value(*primals), (policy[:, :, None] * opponent_policy[:, None] * tangents[0]).sum((1, 2))


@jax.custom_jvp
def _probabilities(payoff: jax.Array, play: Strategies) -> tuple[jax.Array, jax.Array]:
    return play.policy, play.opponent_policy


@_probabilities.defjvp
def _probabilities_jvp(primals: tuple[jax.Array, Strategies], tangents: tuple[jax.Array, Any]) -> Any:
    """Each player goes on making the other indifferent between the actions of their square subgame."""
    (payoff, play), (policy, opponent_policy) = primals, _probabilities(*primals)
    moved = jax.vmap(_keep_indifferent)
    return (policy, opponent_policy), (
        moved(payoff.mT, play.columns, play.rows, (tangents[0] * policy[:, :, None]).sum(1)),
        moved(payoff, play.rows, play.columns, (tangents[0] * opponent_policy[:, None]).sum(2)),
    )


def _keep_indifferent(payoff: jax.Array, rows: jax.Array, columns: jax.Array, change: jax.Array) -> jax.Array:
    """The change of the probabilities of `columns` that evens out a `change` in what `rows` earn."""
    size, dtype = min(payoff.shape), payoff.dtype
    multiply = functools.partial(jnp.matmul, precision="highest")
    # These move the subgame to the top left corner. An identity fills the rest.
    left, right = (
        jax.nn.one_hot(jnp.where(flags, jnp.cumsum(flags, dtype=np.int32) - 1, -1), size, dtype=dtype)
        for flags in (rows, columns)
    )
    used = left.sum(0)
    square = multiply(multiply(left.T, payoff), right) + jnp.diag(1 - used)
    bordered = jnp.block([[square, -used[:, None]], [used[None], 1 - used[None, :1]]])
    return multiply(right, jnp.linalg.solve(bordered, jnp.pad(-multiply(change, left), (0, 1)))[:-1])


@pytree
class Players(Choice):
    """How a game's actions are chosen: in turn, or else at once."""

    opponent_turn: jax.Array | None = array(rank=1, default=None)
    num_opponent_actions: int = static(default=1)

    def rule(self, member: Member) -> Rule:
        if self.opponent_turn is not None:
            return Alternating(member, self.opponent_turn)
        return Minimax(member, self.num_opponent_actions)
