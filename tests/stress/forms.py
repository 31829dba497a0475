"""Builds a batch of cases as each form of model."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from reference import Case

import bellman_jax as bj
from bellman_jax.models.lean import LeanMDP

# Budgets, in [S, A] arrays, at which rows are computed in each sweep, and at which nothing is kept for a pair.
_BUDGETS = {"streamed": 13, "lean": 6}


@dataclasses.dataclass(frozen=True)
class Form:
    """A constructor, and what a model from functions keeps in `memory`: "stored", "merged", "streamed" or "lean"."""

    constructor: str
    memory: str = ""

    name = property(lambda self: f"{self.memory} {self.constructor}".strip())
    is_dense = property(lambda self: self.constructor in ("dense", "pairs", "operator"))
    is_lean = property(lambda self: self.memory == "lean")
    takes_float64 = property(lambda self: self.constructor in ("dense", "sparse", "pairs"))
    shares_table = property(lambda self: self.constructor in ("pairs", "operator") or self.memory == "merged")
    has_graph = property(lambda self: self.constructor != "operator" and self.memory not in _BUDGETS)

    def row_lengths(self, states, actions, width):
        """The most outcomes [S, A, 1] that each pair may have."""
        lengths = np.full((states, actions, 1), width if width < 100 else 5)
        if self.constructor == "pairs":
            lengths[:], lengths[-1, 0] = 2, width
        return lengths

    def restrict(self, case):
        """Takes out of a case what this form cannot say."""
        if not self.takes_float64:
            case.done = np.zeros_like(case.done)
        if self.constructor == "operator":
            case.outcome_reward = 0 * case.outcome_reward
        if self.constructor == "function":  # A step has one reward.
            case.reward, case.outcome_reward = 0 * case.reward, case.reward[..., None] + case.outcome_reward

    def build(self, cases, dtype):
        """The batch of `cases` as one model."""
        case = stacked(cases)
        if self.shares_table:
            shared = ("next_state", "probability", "done") + ("outcome_reward",) * (self.constructor == "pairs")
            first = (0,) * (case.reward.ndim - 2)
            case = dataclasses.replace(case, **{name: getattr(case, name)[first] for name in shared})
        if self.constructor in ("dense", "sparse"):
            return case.model(dense=self.is_dense)
        if self.constructor == "pairs":
            return _from_pairs(case)
        options = {"allowed": case.mask, "terminal": case.terminal, "minimize": case.minimize}
        if self.memory in _BUDGETS:
            options["memory_budget"] = _BUDGETS[self.memory] * case.reward.size * np.dtype(dtype).itemsize
        model = _FROM_FUNCTIONS[self.constructor](case, options)
        assert isinstance(model, LeanMDP) == self.is_lean
        return model


FORMS = (
    Form("dense"),
    Form("sparse"),
    Form("pairs"),
    *(Form("function", memory) for memory in ("stored", "merged", "streamed", "lean")),
    *(Form(constructor, memory) for constructor in ("decision", "operator") for memory in ("", "lean")),
)


def stacked(cases):
    """One case with one more batch axis."""
    names = [field.name for field in dataclasses.fields(Case) if field.name != "minimize"]
    return Case(*(np.array([getattr(case, name) for case in cases]) for name in names), cases[0].minimize)


def simultaneous_game(cases, is_dense, opponent_actions):
    """The games whose pairs of actions are the cases' actions."""
    case = stacked(cases)
    axis = case.reward.ndim - 1

    def split(array):
        return array.reshape(*array.shape[:axis], -1, opponent_actions, *array.shape[axis + 1 :])

    table = (case.probability,) if is_dense else (case.next_state, case.probability)
    return (bj.MarkovGame.dense if is_dense else bj.MarkovGame.sparse)(
        *map(split, (*table, case.reward)),
        case.discount,
        mask=split(case.mask).any(-1),
        opponent_mask=split(case.mask).any(-2),
        outcome_reward=split(case.outcome_reward),
        done=split(case.done),
        terminal=case.terminal,
        minimize=case.minimize,
    )


def _from_pairs(case):
    *batch, states, actions = case.reward.shape
    # Rows are filled up with stored zeros, so that every batch has the same layout and is compiled once.
    lengths = Form("pairs").row_lengths(states, actions, states)
    is_stored = np.argsort(np.argsort(-case.probability, -1), -1) < lengths
    is_stored = (is_stored | (case.probability > 0)).reshape(-1, states)
    rows = scipy.sparse.csr_array(is_stored, dtype=float)
    rows.data[:] = case.probability.reshape(-1, states)[is_stored]
    return bj.MDP.from_pairs(
        *np.divmod(np.arange(states * actions), actions),
        rows,
        case.reward.reshape(*batch, -1),
        case.discount,
        mask=case.mask.reshape(*batch, -1),
        terminal=case.terminal,
        outcome_reward=case.outcome_reward.reshape(-1, states),
        done=case.done.reshape(-1, states),
        minimize=case.minimize,
    )


def _step(tables, state, action, event):
    return tuple(table[..., state, action, event] for table in tables)


def _from_function(case, options):
    tables = (case.next_state, case.probability, case.outcome_reward)
    return bj.MDP.from_function(_step, *case.probability.shape[-3:], case.discount, tables, **options)


def _decide(params, state, action):
    return state * params[0].shape[-1] + action, params[0][..., state, action]


def _chance(params, post, event):
    return _step(params[1], *jnp.divmod(post, params[0].shape[-1]), event)


def _from_post_decision(case, options):
    states, actions, events = case.probability.shape[-3:]
    params = case.reward, (case.next_state, case.probability, case.outcome_reward)
    return bj.MDP.from_post_decision(
        _decide, _chance, states, actions, events, case.discount, params, post_states=states * actions, **options
    )


def _expect(table, value):
    return jnp.matmul(table, value, precision="highest")


def _from_operator(case, options):
    return bj.MDP.from_operator(
        _expect, case.reward, *case.reward.shape[-2:], case.discount, case.probability, **options
    )


_FROM_FUNCTIONS = {"function": _from_function, "decision": _from_post_decision, "operator": _from_operator}
