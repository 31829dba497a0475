"""What a solver returns."""

import jax

from bellman_jax.core.derivatives import safe_log
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.operators.rules import one_hot_policy


@pytree
class Solution:
    """Values, actions and their certificate: an immutable pytree, with the batch axes in front.

    A member that failed under `jit`, `vmap` or `scan` holds NaN, actions of -1 and `converged` False.

    Attributes:
        value: [..., S] state values.
        advantage: [..., S, A] action values less the state's value. It comes from centred values,
            so it is more accurate than `q - value`. Forbidden actions hold -inf (+inf for costs).
        action: [..., S] best actions against `q`; with a prior, the most probable ones. A tie goes to the lowest index.
        error_bound: [...] bounds on the error of every value and allowed q, rounding included.
        tol: [...] the bounds that were asked for.
        converged: [...] whether `error_bound <= tol`.
        iterations: [...] the full sweeps over all states and actions.
    """

    value: jax.Array = array(rank=1)
    advantage: jax.Array = array(rank=2)
    action: jax.Array = array(rank=1)
    error_bound: jax.Array = array(rank=0)
    tol: jax.Array = array(rank=0)
    converged: jax.Array = array(rank=0)
    iterations: jax.Array = array(rank=0)
    mixed_policy: jax.Array | None = array(rank=2)
    mixed_log_policy: jax.Array | None = array(rank=2)
    # Beside an infinite value, q does not follow from the advantage.
    stored_q: jax.Array | None = array(rank=2, default=None)

    @property
    def num_actions(self) -> int:
        """A."""
        return self.advantage.shape[-1]

    @property
    def q(self) -> jax.Array:
        """The [..., S, A] action values."""
        return _q(self.value, self.advantage) if self.stored_q is None else self.stored_q

    @property
    def policy(self) -> jax.Array:
        """The [..., S, A] probabilities that earn `value`: one-hot or Gibbs from `solve`, or as given to `evaluate`."""
        if self.mixed_policy is not None:
            return self.mixed_policy
        return _one_hot(self.action, self.num_actions, self.value.dtype)

    @property
    def log_policy(self) -> jax.Array:
        """The logarithm of `policy`. After a soft `solve` it is right even where `policy` underflows."""
        return _log(self.policy) if self.mixed_log_policy is None else self.mixed_log_policy


@pytree
class FiniteSolution(Solution):
    """A `Solution` by time, time 0 first: `value` is [..., horizon + 1, S], and `action` is [..., horizon, S].

    `q`, `advantage` and the policies also have `horizon` times. The bound covers all times.
    `iterations` is less than the horizon if the differences between the states' values settled before time 0.
    """

    width: int = static()

    @property
    def num_actions(self) -> int:
        """A."""
        return self.width

    @property
    def q(self) -> jax.Array:
        """The [..., horizon, S, A] action values."""
        if self.advantage is None:
            raise AttributeError('keep="values" leaves out q; pass keep="all"')
        return _q(self.value[..., :-1, :], self.advantage)


@jax.jit
def _q(value: jax.Array, advantage: jax.Array) -> jax.Array:
    return value[..., None] + advantage


_log = jax.jit(safe_log)
_one_hot = jax.jit(one_hot_policy, static_argnums=(1, 2))
