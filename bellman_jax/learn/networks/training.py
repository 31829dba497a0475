"""The loop that trains networks from replay. An algorithm adds a way to act and the loss of one step."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.learn.agents.episodes import Agent, Options, Step
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.packing import Function, Packed, as_function, pack
from bellman_jax.learn.engine.settings import FRACTION, NOT_NEGATIVE, Number, Rate, RateLike, count, number, rate, size
from bellman_jax.learn.networks.replay import empty_ring, sampled, stored
from bellman_jax.learn.runs import ControlRun, NetworkRun
from bellman_jax.learn.sources.worlds import World


class TrainingOptions(Options, total=False):
    """The keyword options of learners that train networks, beside those of `Options`.

    Attributes:
        learning_rate: [...] constants or a schedule of the step, for an `optimizer` that is still to be
            built, such as `optax.adam` itself. By default 0.001.
        capacity: the steps that replay holds. By default 10,000.
        batch_size: the steps replayed in one update. By default 32.
        warmup: [...] the step of the first update. By default 100.
        train_every: [...] the steps between updates. By default 1.
        target_every: [...] the updates between moves of the target network. By default 100.
        target_rate: [...] how far it moves. By default 1, which copies.
    """

    learning_rate: RateLike
    capacity: int
    batch_size: int
    warmup: ArrayLike
    train_every: ArrayLike
    target_every: ArrayLike
    target_rate: ArrayLike


@pytree
class Network:
    """A user's `apply(params, observation)`, and its first parameters or the function of a key that draws them."""

    apply: Function
    first: Function | Packed

    def first_params(self, noise: Noise) -> Any:
        """One member's parameters before training."""
        params = self.first(noise.key()) if isinstance(self.first, Function) else self.first.unpack()
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)

    def per_action(self, world: World, params: Any, state: Any) -> jax.Array:
        """The network's [A] outputs."""
        outputs = jnp.asarray(self.apply(params, state))
        if outputs.shape != (world.num_actions,):
            raise ValueError(
                f"apply must map one observation to {world.num_actions} numbers, one for each action; "
                f"got shape {outputs.shape}"
            )
        return outputs.astype(world.dtype)


def as_network(apply: Callable[..., Any], params: Any) -> Network:
    """The network that a user's arguments stand for."""
    # A module that is a pytree can be called too, but it has leaves of its own.
    is_drawn = callable(params) and (isinstance(params, jax.tree_util.Partial) or jax.tree.leaves(params)[0] is params)
    return Network(as_function("apply", apply), as_function("params", params) if is_drawn else pack(params))


@pytree
class Training:
    """The optimiser, as its `init` and `update` or as what builds one from `learning_rate`, and the timing."""

    optimizer: tuple[Function, ...]
    learning_rate: Rate | None
    warmup: Number
    train_every: Number
    target_every: Number
    target_rate: Number
    capacity: int = static()
    batch_size: int = static()

    def functions(self, time: jax.Array) -> Any:
        """The optimiser's `init` and `update` at step `time`."""
        return self.optimizer if self.learning_rate is None else self.optimizer[0](self.learning_rate.at(time))


def as_training(world: World, optimizer: Any, options: Mapping[str, Any]) -> Training:
    """The training that a user's `optimizer` and `TrainingOptions` stand for."""
    import optax  # Slow to import, and needed only here.

    optimizer, learning_rate = optax.adam if optimizer is None else optimizer, options.get("learning_rate")
    if hasattr(optimizer, "update"):
        if learning_rate is not None:
            raise TypeError("this optimizer already has its learning rate; pass one still to be built, like optax.adam")
    elif callable(optimizer):
        given = 1e-3 if learning_rate is None else learning_rate
        learning_rate = rate("learning_rate", given, world.dtype, NOT_NEGATIVE, has_visits=False)
    else:
        raise TypeError(f"optimizer must be an optax optimiser or build one; got {type(optimizer).__name__}")
    functions = (optimizer.init, optimizer.update) if learning_rate is None else (optimizer,)
    return Training(
        tuple(as_function("optimizer", function) for function in functions),
        learning_rate,
        count("warmup", options.get("warmup", 100), NOT_NEGATIVE),
        count("train_every", options.get("train_every", 1)),
        count("target_every", options.get("target_every", 100)),
        number("target_rate", options.get("target_rate", 1.0), world.dtype, FRACTION),
        size("capacity", options.get("capacity", 10_000)),
        size("batch_size", options.get("batch_size", 32)),
    )


class Trained(NamedTuple):
    """What an update changes."""

    params: Any
    target: Any
    optimizer_state: Any
    updates: jax.Array


class Memory(NamedTuple):
    """A network agent's memory."""

    trained: Trained
    replay: Step


@pytree
class NetworkAgent(Agent):
    """Stores each step, and descends the mean loss of replayed ones."""

    training: Training

    estimates_q = True

    @abc.abstractmethod
    def first_params(self, noise: Noise) -> Any:
        """All that is trained, before training."""

    @abc.abstractmethod
    def loss(self, world: World, params: Any, target: Any, step: Step) -> jax.Array:
        """The loss of one step, to be differentiated by `params`. `target` is their lagging copy."""

    @abc.abstractmethod
    def tables(self, world: World, params: Any) -> ControlRun:
        """What the networks say in every numbered state."""

    def begin(self, world: World, state: Any, noise: Noise) -> Memory:
        params = self.first_params(noise)
        trained = Trained(params, params, self.training.functions(jnp.int32(0))[0](params), jnp.int32(0))
        return Memory(trained, empty_ring(Step.blank(state, world.dtype), self.training.capacity))

    def update(self, world: World, memory: Memory, step: Step, noise: Noise) -> Memory:
        import optax

        training, replay = self.training, stored(memory.replay, step, noise.time)

        def train(old: Trained) -> Trained:
            steps = sampled(replay, training.batch_size, noise)

            def mean_loss(params: Any) -> jax.Array:
                return jax.vmap(lambda step: self.loss(world, params, old.target, step))(steps).mean()

            gradient = jax.grad(mean_loss)(old.params)
            is_moved = (old.updates + 1) % training.target_every.value == 0
            # The parameters may have another float type than the model.
            with jax.numpy_dtype_promotion("standard"):
                changes, state = training.functions(noise.time)[1](gradient, old.optimizer_state, old.params)
                params = optax.apply_updates(old.params, changes)
                moved = optax.incremental_update(params, old.target, training.target_rate.value)
            target = jax.tree.map(
                lambda new, kept: jnp.where(is_moved, new.astype(kept.dtype), kept), moved, old.target
            )
            return Trained(params, target, state, old.updates + 1)

        taken = noise.time + 1
        is_due = (taken >= training.warmup.value) & (taken % training.train_every.value == 0)
        return Memory(lax.cond(is_due, train, lambda old: old, memory.trained), replay)

    def answer(self, world: World, memory: Memory) -> NetworkRun:
        params = memory.trained.params
        tables: Any = dict.fromkeys(ControlRun.__annotations__)
        return NetworkRun(**(tables if world.num_states is None else vars(self.tables(world, params))), params=params)

    def footprint(self, world: World) -> None:
        return None
