"""Asks of a model what the options of `bellman-jax solve` ask."""

import argparse
import math
from typing import Any, NamedTuple

import numpy as np

from bellman_jax.core import memory
from bellman_jax.files.faults import quoted
from bellman_jax.files.storage import load_labels
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.mdp import MDP, exact_discount
from bellman_jax.solvers.discounted import solve
from bellman_jax.solvers.finite.horizon import solve_finite
from bellman_jax.solvers.undiscounted.average import solve_average
from bellman_jax.solvers.undiscounted.reach import reach_cost, reach_probability

_MOST_LISTED, _BYTES_PER_ROW = 20, 32


class Answer(NamedTuple):
    """A solution, its criterion in words, and [..., S] flags of the states in which no action is taken."""

    solution: Any
    criterion: str
    is_over: np.ndarray


def answer(model: Any, arguments: argparse.Namespace) -> Answer:
    """Solves an `MDP` or a `MarkovGame`. An option that would be ignored is refused."""
    asked = next((name for name in ("horizon", "average", "reach", "reach_cost") if getattr(arguments, name)), None)
    _refuse_misfits(model, arguments, asked)
    mdp = model.joint if isinstance(model, MarkovGame) else model
    is_over = np.zeros(mdp.num_states, bool) if mdp.terminal is None else np.asarray(mdp.terminal)
    options = {
        name: value for name in ("tol", "method", "temperature") if (value := getattr(arguments, name)) is not None
    }

    if asked in ("reach", "reach_cost"):
        names = getattr(arguments, asked)
        target = _target(mdp, names, arguments)
        least = asked == "reach_cost" if arguments.minimize is None else arguments.minimize
        solver, words = (reach_probability, "probability of") if asked == "reach" else (reach_cost, "expected cost of")
        criterion = f"{'least' if least else 'greatest'} {words} reaching {' or '.join(names)}"
        return Answer(solver(mdp, target, least=least, **options), criterion, is_over | target)

    if arguments.minimize not in (None, mdp.minimize):
        model = mdp = _turned(mdp)
    aim = "least {} cost" if mdp.minimize else "greatest {} reward"
    discounts = np.unique(exact_discount(mdp))
    details = [] if asked == "average" or mdp.undiscounted else [f"discount {discounts[0]:.15g}"]
    if details and len(discounts) > 1:
        details[0] += f" to {discounts[-1]:.15g}"
    solution: Any
    if asked == "average":
        solution, kind = solve_average(model, **options), "average"
    elif asked == "horizon":
        if not arguments.first_step:
            needed = _BYTES_PER_ROW * arguments.horizon * math.prod(mdp.batch_shape) * mdp.num_states
            memory.require(needed, "a row for each time and state", "pass --first-step for time 0 alone")
        solution = solve_finite(model, arguments.horizon, keep="first" if arguments.first_step else "values", **options)
        kind, details = "finite-horizon", [f"horizon {arguments.horizon}", *details]
    else:
        solution, kind = solve(model, **options), "total" if mdp.undiscounted else "discounted"
    if arguments.temperature is not None:
        details.append(f"temperature {arguments.temperature:g}")
    return Answer(solution, ", ".join([aim.format(kind), *details]), is_over)


def _refuse_misfits(model: MDP | MarkovGame, arguments: argparse.Namespace, asked: str | None) -> None:
    suffix = arguments.file.suffix.lower()
    if asked is None and arguments.discount is None and suffix != ".npz":
        raise ValueError(
            f"{arguments.file} holds no discount. Pass --discount, which is 1 for the total reward, "
            "or one of --horizon, --average, --reach and --reach-cost"
        )
    ignored = {
        None: ["first_step"],
        "horizon": ["method"],
        "average": ["first_step", "discount"],
    }.get(asked, ["first_step", "discount", "temperature"])
    for name in ignored:
        if getattr(arguments, name) is not None and getattr(arguments, name) is not False:
            where = "without --horizon" if name == "first_step" else f"with --{asked}"
            raise ValueError(f"--{name} does not apply {where}".replace("_", "-"))
    if isinstance(model, MarkovGame):
        if asked not in (None, "horizon") or arguments.temperature is not None or arguments.minimize is not None:
            raise ValueError(f"{arguments.file} holds a game, whose criteria are --discount and --horizon alone")
    elif suffix == ".tra" and asked != "reach" and not arguments.rewards:
        from bellman_jax.files.explicit.reader import REWARD_SUFFIXES, companions

        if not companions(arguments.file, REWARD_SUFFIXES):
            raise ValueError(f"no rewards have the same name as {arguments.file}; name their file with --rewards")


def _turned(mdp: MDP) -> MDP:
    """The model with the opposite aim, in which the same actions are forbidden."""
    is_allowed = np.isfinite(mdp.reward) & (True if mdp.mask is None else np.asarray(mdp.mask))
    return mdp.replace(minimize=not mdp.minimize, mask=is_allowed)


def _target(mdp: MDP, names: list[str], arguments: argparse.Namespace) -> np.ndarray:
    """[S] flags of the states that have one of `names` as a label, as a name or else as a number."""
    labels = {}
    if (
        arguments.file.suffix.lower() == ".tra"
        and (path := arguments.labels or arguments.file.with_suffix(".lab")).exists()
    ):
        labels = load_labels(path, mdp, encoding=arguments.encoding)
    target = np.zeros(mdp.num_states, bool)
    for name in names:
        if name in labels:
            target |= labels[name]
        elif name in (mdp.state_names or ()):
            target[(mdp.state_names or ()).index(name)] = True
        elif (
            name.isdecimal()
            and int(name) < mdp.num_states
            and (mdp.state_names is None or arguments.file.suffix.lower() == ".tra")
        ):
            target[int(name)] = True
        else:
            known = [*labels] or mdp.state_names or ()
            listed = ", ".join(map(quoted, known[:_MOST_LISTED])) + ", ..." * (len(known) > _MOST_LISTED)
            raise ValueError(
                f"the target {quoted(name)} is no label or state; "
                f"the {'labels' if labels else 'states'} are {listed or f'0 to {mdp.num_states - 1}'}"
            )
    return target
