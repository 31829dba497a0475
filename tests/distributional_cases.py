"""Small models with every option, and distributional backups written plainly in NumPy."""

import dataclasses

import numpy as np
import scipy.sparse

import bellman_jax as bj


@dataclasses.dataclass
class Case:
    """A model, and its [S, A, K] outcomes as NumPy arrays. `reward` is all that an outcome pays."""

    mdp: bj.MDP
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    ends: np.ndarray
    allowed: np.ndarray
    terminal: np.ndarray
    discount: float
    policy: np.ndarray

    def mixture(self, state, action, following):
        """The values and weights of one pair's return. `following[s]` holds those of state s."""
        if self.terminal[state]:
            return np.zeros(1), np.ones(1)
        parts = []
        for after, p, reward, ends in zip(
            *(field[state, action] for field in (self.next_state, self.probability, self.reward, self.ends)),
            strict=True,
        ):
            values, weights = (np.zeros(1), np.ones(1)) if ends or self.terminal[after] else following[after]
            parts.append((reward + self.discount * values, p * weights))
        return tuple(np.concatenate(field) for field in zip(*parts, strict=True))

    def backup(self, values, weights, policy, project):
        """`project` of each backup, for tables [S, N] or [S, A, N]. Forbidden pairs hold NaN."""

        def mixed(state, of_action):
            parts = [(*of_action(a), share) for a, share in enumerate(policy[state]) if share > 0]
            return np.concatenate([v for v, _, _ in parts]), np.concatenate([share * w for _, w, share in parts])

        states, result = range(len(values)), np.full(values.shape, np.nan)
        if values.ndim == 2:
            following = list(zip(values, weights, strict=True))
            return np.array([project(*mixed(s, lambda a, s=s: self.mixture(s, a, following))) for s in states])
        following = [mixed(s, lambda a, s=s: (values[s, a], weights[s, a])) for s in states]
        for state, action in np.argwhere(self.allowed | self.terminal[:, None]):
            result[state, action] = project(*self.mixture(state, action, following))
        return result

    def sample_returns(self, count, steps=150):
        """[S, count] Monte Carlo returns of `policy`."""
        rng = np.random.default_rng(0)
        state = np.arange(len(self.terminal)).repeat(count)
        total, weight = np.zeros(len(state)), 1.0 * ~self.terminal[state]

        def draw(rows):
            return (rows.cumsum(-1)[:, :-1] < rng.random((len(rows), 1))).sum(-1)

        for _ in range(steps):
            action = draw(self.policy[state])
            place = (state, action, draw(self.probability[state, action]))
            total, state = total + weight * self.reward[place], self.next_state[place]
            weight = weight * self.discount * ~(self.ends[place] | self.terminal[state])
        return total.reshape(-1, count)


def make(kind, seed=0, discount=0.8, dtype=np.float64):
    """A "sparse" model of costs with every option, a plain "dense" one, or a "ragged" one with two long rows."""
    rng = np.random.default_rng(seed)
    states, actions = (40, 2) if kind == "ragged" else (5, 3)
    shape = (states, actions, 3 if kind == "sparse" else states)
    next_state = np.broadcast_to(np.arange(shape[2]), shape)
    probability, reward = rng.dirichlet(np.ones(shape[2]), shape[:2]), rng.normal(size=shape[:2])
    extra, done = np.zeros(shape), np.zeros(shape, bool)
    allowed, terminal = np.ones(shape[:2], bool), np.zeros(states, bool)
    if kind == "dense":
        mdp = bj.MDP.dense(probability.astype(dtype), reward.astype(dtype), discount)
    elif kind == "sparse":
        next_state, extra, done = rng.integers(states, size=shape), rng.normal(size=shape), rng.random(shape) < 0.15
        allowed[1, 0] = allowed[2, 2] = False
        terminal[4] = True
        is_read = (allowed & ~terminal[:, None])[..., None]
        mdp = bj.MDP.sparse(
            np.where(is_read, next_state, 99),
            np.where(is_read, probability, np.nan).astype(dtype),
            np.where(is_read[..., 0], reward, np.nan).astype(dtype),
            discount,
            **{"outcome_reward": extra.astype(dtype), "done": done, "mask": allowed, "terminal": terminal},
            minimize=True,
        )
    else:
        is_kept = (next_state - np.arange(states)[:, None, None]) % states < 2
        is_kept[3, 1] = is_kept[7, 0] = terminal[9] = True
        probability = probability * is_kept / (probability * is_kept).sum(-1, keepdims=True)
        table = scipy.sparse.csr_matrix(probability.reshape(-1, states))
        mdp = bj.MDP.from_pairs(
            *np.indices(shape[:2]).reshape(2, -1), table, reward.ravel(), discount, terminal=terminal
        )
        assert type(mdp.table).__name__ == "RaggedTable"
    policy = rng.dirichlet(np.ones(actions), states) * allowed
    policy /= policy.sum(-1, keepdims=True)
    return Case(mdp, next_state, probability, reward[..., None] + extra, done, allowed, terminal, discount, policy)


def coin(discount=0.5):
    """One state that pays 0 or 1 evenly. At a discount of ½ its return is uniform on [0, 2]."""
    return bj.MDP.sparse([[[0, 0]]], [[[0.5, 0.5]]], [[0.0]], discount, outcome_reward=[[[0.0, 1.0]]])


def hats(values, weights, atoms):
    """The C51 projection by its definition: each atom takes the mass under its hat function."""
    return np.array([weights @ np.interp(values, atoms, hat) for hat in np.eye(len(atoms))])


def midpoint_quantiles(values, weights, count):
    order = np.argsort(values)
    return values[order][np.searchsorted(weights[order].cumsum(), (np.arange(count) + 0.5) / count - 1e-12)]


def cramer_on(atoms, left, right):
    """The largest Cramér distance between rows of probabilities on the same atoms."""
    difference = np.cumsum(np.asarray(left, float) - np.asarray(right, float), -1)[..., :-1]
    return np.sqrt(np.nanmax(difference**2 @ np.diff(np.asarray(atoms, float))))
