"""C51 and QR-DQN: the DQN loop, with a distribution for each action."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree
from bellman_jax.distributional.distributions import Distribution
from bellman_jax.distributional.learners.heads import Head, QuantileHead, Target, categorical_head
from bellman_jax.learn.agents.episodes import Source, Step, as_world, interact
from bellman_jax.learn.agents.exploration import as_exploration
from bellman_jax.learn.engine.settings import NOT_NEGATIVE, RateLike, number
from bellman_jax.learn.networks.deep_q import Dqn
from bellman_jax.learn.networks.training import Memory, TrainingOptions, as_network, as_training
from bellman_jax.learn.runs import NetworkRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults
from bellman_jax.operators.rules import best_action


@pytree
class DistributionNetworkRun(NetworkRun):
    """A trained network, and its [..., S, A] `distribution` if the states are numbered. `q` is its mean."""

    distribution: Distribution | None


class DeepOptions(TrainingOptions, total=False):
    """The keyword options of `c51` and `qr_dqn`, beside those of `TrainingOptions`. They are as in `bj.learn.dqn`."""

    steps: int | None
    epsilon: RateLike
    softmax: RateLike
    behavior: Any
    double: bool


@pytree
class _DistributionalDqn(Dqn):
    head: Head

    def _outputs(self, world: World, params: Any, state: Any) -> jax.Array:
        outputs = jnp.asarray(self.network.apply(params, state))
        if outputs.ndim != 2 or outputs.shape != (world.num_actions, self.head.size or outputs.shape[1]):
            raise ValueError(
                f"apply must map one observation to shape ({world.num_actions}, {self.head.size or 'N'}), "
                f"a row for each action; got {outputs.shape}"
            )
        return outputs.astype(world.dtype)

    def _distributions(self, world: World, params: Any, state: Any) -> jax.Array:
        return self.head.of_outputs(self._outputs(world, params, state))

    def q(self, world: World, params: Any, state: Any) -> jax.Array:
        mean = self.head.mean(self._distributions(world, params, state))
        return jnp.where(world.allowed(state), world.sign * mean, -jnp.inf)

    def loss(self, world: World, params: Any, target: Any, step: Step) -> jax.Array:
        chooser = lax.stop_gradient(params) if self.double else target
        following = self._distributions(world, target, step.next_state)[
            best_action(self.q(world, chooser, step.next_state))
        ]
        # The observation after an end may hold anything.
        following = jnp.where(step.ended, self.head.of_outputs(jnp.zeros_like(following)), following)
        outputs = jax.vmap(step.taken, 1)(self._outputs(world, params, step.state))
        return self.head.loss(outputs, Target.of(world, step, following))

    def answer(self, world: World, memory: Memory) -> DistributionNetworkRun:
        run, distribution = super().answer(world, memory), None
        if world.num_states is not None:
            table = world.in_every_state(lambda state: self._distributions(world, run.params, state))
            distribution = self.head.published(world, table, world.allowed_table())
        return DistributionNetworkRun(**vars(run), distribution=distribution)

    def faults(self, world: World) -> Faults:
        return super().faults(world) | self.head.faults()


def _train(
    key: ArrayLike,
    world: World,
    head: Head,
    apply: Callable[..., Any],
    params: Any,
    optimizer: Any,
    options: DeepOptions,
) -> DistributionNetworkRun:
    exploring = (options.get("epsilon"), options.get("softmax"), options.get("behavior"))
    agent = _DistributionalDqn(
        training=as_training(world, optimizer, options),
        network=as_network(apply, params),
        exploration=as_exploration(world, *exploring, None, has_visits=False),
        softness=None,
        huber=None,
        double=bool(options.get("double")),
        head=head,
    )
    return interact(key, world, agent, options.get("steps"), options)


def c51(
    key: ArrayLike,
    mdp: Source,
    apply: Callable[[Any, Any], jax.Array],
    params: Any,
    optimizer: Any = None,
    *,
    atoms: ArrayLike,
    **options: Unpack[DeepOptions],
) -> DistributionNetworkRun:
    """As `bj.learn.dqn`, by `categorical_loss`. `apply(params, observation)` gives [A, M] logits over `atoms` [M]."""
    world = as_world(mdp, options, DeepOptions)
    return _train(key, world, categorical_head(mdp, world, atoms), apply, params, optimizer, options)


def qr_dqn(
    key: ArrayLike,
    mdp: Source,
    apply: Callable[[Any, Any], jax.Array],
    params: Any,
    optimizer: Any = None,
    *,
    huber: ArrayLike = 0.0,
    **options: Unpack[DeepOptions],
) -> DistributionNetworkRun:
    """As `bj.learn.dqn`, by `quantile_loss` with its `huber` [...]. `apply` gives [A, N] quantiles."""
    world = as_world(mdp, options, DeepOptions)
    head = QuantileHead(None, number("huber", huber, world.dtype, NOT_NEGATIVE))
    return _train(key, world, head, apply, params, optimizer, options)
