"""Peers that solve a batch under `jax.vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import ACCURACY, Run, Variants
from benchmarks.problems import Problem


def textbook(problem: Problem) -> Variants:
    """Value iteration in a `while_loop`, stopped by the largest change."""
    discount = problem.discount

    def solve(next_state: jax.Array | None, probability: jax.Array, reward: jax.Array) -> jax.Array:
        def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            value, _ = state
            expected = probability @ value if next_state is None else (probability * value[next_state]).sum(-1)
            new = (reward + discount * expected).max(-1)
            return new, jnp.abs(new - value).max()

        first = (jnp.zeros(len(reward)), jnp.asarray(jnp.inf))
        return jax.lax.while_loop(lambda state: state[1] * discount > ACCURACY * (1 - discount), step, first)[0]

    def prepare() -> Run:
        fields = jax.device_put((problem.next_state, problem.probability, problem.reward))
        solve_all = jax.jit(jax.vmap(solve))
        return lambda: solve_all(*fields).block_until_ready()

    return {"value iteration": prepare}


def jaxdp(problem: Problem) -> Variants:
    """jaxdp supplies the steps, and leaves the loop to its caller. Its tables are dense, [A, next S, S]."""
    import jaxdp

    planner = jaxdp.PolicyIteration(gamma=problem.discount)

    def solve(transition: jax.Array, reward: jax.Array) -> jax.Array:
        states = len(reward)
        outcome_reward = jnp.broadcast_to(reward.T[..., None], transition.shape)
        mdp = jaxdp.MDP(
            transition=transition,
            reward=outcome_reward,
            initial=jnp.full(states, 1 / states),
            terminal=jnp.zeros(states),
        )

        def step(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            state = planner.update(mdp, carry[0])
            return state, jnp.abs(state.v_val - carry[0].v_val).max()

        first = planner.init(mdp, jaxdp.greedy_map.v(mdp, jnp.zeros(states), problem.discount))
        return jax.lax.while_loop(lambda carry: carry[1] > ACCURACY, step, (first, jnp.asarray(jnp.inf)))[0].v_val

    def prepare() -> Run:
        import chex

        chex.disable_asserts()  # Its value checks cannot be traced.
        tables = np.stack([problem.table(member).transpose(1, 2, 0) for member in range(len(problem))])
        fields = jax.device_put((tables, problem.reward))
        solve_all = jax.jit(jax.vmap(solve))
        return lambda: solve_all(*fields).block_until_ready()

    return {"policy iteration": prepare}
