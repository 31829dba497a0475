"""`bellman-jax solve`: solves the model in a file."""

import argparse
import codecs
import contextlib
import importlib.util
import io
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from bellman_jax.cli.criteria import Answer, answer
from bellman_jax.cli.report import WRITERS, columns_of
from bellman_jax.cli.terminal import positive
from bellman_jax.files.atomic import replacing
from bellman_jax.files.npz.archive import write_archive
from bellman_jax.files.storage import load
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.mdp import MDP
from bellman_jax.solvers.iteration.methods import METHODS

_PICTURES = (".png", ".svg", ".pdf")
# Up to here the hardest model, a chain that takes a sweep for each state, loses no more than compiling gains.
_FEW_ENTRIES, _USUAL_SWEEPS = 20_000, 1000
_DESCRIPTION = """\
Solves the model in FILE in float64. Prints each state's optimal value and action,
and a true bound on the values' error. FILE is one of these:

  .csv  a header and one row for each transition, by names or by numbers from 0:
            state,action,next_state,probability,reward
            idle,work,busy,0.8,2
        A state without rows is terminal. (Also .tsv and .txt.)
  .tra  PRISM's or Storm's explicit model, with the labels and rewards beside it
  .npz  a model, a batch or a game from bellman_jax.save
"""
_EXAMPLES = """\
examples:
  bellman-jax solve model.csv --discount 0.95
  bellman-jax solve model.csv --discount 1 --output values.csv --plot values.png
  bellman-jax solve model.csv --horizon 10 --format json
  bellman-jax solve model.npz --temperature 0.1
  bellman-jax solve robot.tra --reach goal --minimize
  bellman-jax solve robot.tra --reach-cost goal --rewards time.srew
"""


def add_to(commands: Any) -> None:
    """Adds the command to a parser's `commands`."""
    parser = commands.add_parser(
        "solve",
        help="solve the model in a .csv, .tra or .npz file",
        usage="%(prog)s FILE [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the model")
    parser.set_defaults(run=_run)

    group = parser.add_argument_group("criterion")
    group.add_argument(
        "--discount",
        type=float,
        metavar="G",
        help="from 0 to 1, which gives the total reward; an .npz file has its own",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--horizon", type=positive, metavar="N", help="the reward of N decisions, for each time")
    add("--average", action="store_true", help="the long-run mean reward per step, and the bias")
    add(
        "--reach",
        action="append",
        metavar="TARGET",
        help="the greatest probability of reaching a label, or a state by name or number; repeat it for more",
    )
    add("--reach-cost", action="append", metavar="TARGET", help="the least expected sum of rewards until then")
    group.add_argument("--temperature", type=float, metavar="T", help="soft: a policy also earns T times its entropy")
    add = group.add_mutually_exclusive_group().add_argument
    add("--minimize", action="store_const", const=True, help="seek the least: the rewards are costs")
    add("--maximize", action="store_const", const=False, dest="minimize", help="seek the greatest")

    add = parser.add_argument_group("solver").add_argument
    add("--tol", type=float, help="the largest acceptable error (default: about 1e-9 of the largest value)")
    add("--method", choices=METHODS, metavar="NAME", help=f"one of {', '.join(METHODS)} (default: auto)")

    add = parser.add_argument_group("input").add_argument
    add(
        "--rewards",
        type=Path,
        action="append",
        metavar="FILE",
        help="rewards for a .tra file; repeat it to add them up",
    )
    add("--labels", type=Path, metavar="FILE", help="labels for a .tra file (default: the .lab file of the same name)")
    add("--names", action="store_true", help="take a table's states and actions as names, exactly as they are spelled")
    add("--normalize", action="store_true", help="rescale probabilities that are rounded, or are counts")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a table's decimal mark, where its cells do not show it")
    add("--encoding", metavar="NAME", help="that of the text, such as cp1252 (default: UTF-8)")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=WRITERS, help="(default: by the suffix of --output, or else a table)")
    add("-o", "--output", type=Path, metavar="FILE", help="write here and print nothing; .npz keeps the whole solution")
    add("--first-step", action="store_true", help="with --horizon, give only time 0")
    add("--plot", type=Path, metavar="FILE", help=f"draw the values and the policy into a {', '.join(_PICTURES)} file")


def _run(arguments: argparse.Namespace) -> None:
    jax.config.update("jax_enable_x64", True)
    form = _format(arguments)
    _check_outputs(arguments)
    model = _load(arguments)
    if arguments.plot and (isinstance(model, MarkovGame) or model.batch_shape):
        raise ValueError("--plot draws the solution of a single MDP, and not of a batch or a game")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:  # Known before a long solve.
        raise ImportError('--plot needs Matplotlib: pip install "bellman-jax[plot]"')
    if arguments.owns_process and _is_quick(model, arguments):
        jax.config.update("jax_disable_most_optimizations", True)

    # A folder that is missing shows before the work, and no file is replaced until all are complete.
    with contextlib.ExitStack() as files:
        output, picture = (path and files.enter_context(replacing(path)) for path in (arguments.output, arguments.plot))
        found = answer(model, arguments)
        if picture:
            _draw(found.solution, picture, arguments.plot.suffix)
        if output and form == "npz":
            from bellman_jax.files.npz.solutions import store_solution

            write_archive(output, *store_solution(found.solution))
        elif output:
            _report(codecs.getwriter("utf-8")(output), form, model, found)
    if not output:
        if form == "csv" and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # It is data, whatever the terminal can show.
        _report(sys.stdout, form, model, found)


def _is_quick(model: MDP | MarkovGame, arguments: argparse.Namespace) -> bool:
    """Whether optimising the solver's program would take longer than it saves. A slow method may sweep for long."""
    work = sum(leaf.size for leaf in jax.tree.leaves(model)) * max(1, (arguments.horizon or 0) / _USUAL_SWEEPS)
    return isinstance(model, MDP) and arguments.method in (None, "auto") and work <= _FEW_ENTRIES


def _report(stream: Any, form: str, model: MDP | MarkovGame, found: Answer) -> None:
    facts = {
        "criterion": found.criterion,
        "states": model.num_states,
        "actions": model.num_actions,
        "error_bound": float(np.asarray(found.solution.error_bound).max()),
        "iterations": int(np.asarray(found.solution.iterations).max()),
    }
    WRITERS[form](stream, facts, columns_of(found.solution, found.is_over))


def _draw(solution: Any, stream: BinaryIO, suffix: str) -> None:
    from matplotlib import pyplot

    from bellman_jax import plot

    figure = plot.solution(solution)
    figure.savefig(stream, format=suffix[1:].lower(), dpi=150)
    pyplot.close(figure)


def _format(arguments: argparse.Namespace) -> str:
    suffix = arguments.output.suffix.lower()[1:] if arguments.output else ""
    named = suffix if suffix in ("csv", "json", "npz") else None
    if named and arguments.format not in (None, named):
        raise ValueError(f"--format {arguments.format} does not fit {arguments.output}")
    return named or arguments.format or "table"


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot needs a name that ends in one of {', '.join(_PICTURES)}; got {arguments.plot}")
    taken = [arguments.file, arguments.labels, *(arguments.rewards or ())]
    if arguments.file.suffix.lower() == ".tra":
        from bellman_jax.files.explicit.reader import companions

        taken += companions(arguments.file)
    for path in filter(None, (arguments.output, arguments.plot)):
        for other in filter(None, taken):
            is_same = path.samefile(other) if path.exists() and other.exists() else False
            if is_same or os.path.realpath(path) == os.path.realpath(other):
                raise ValueError(
                    f"writing {path} would overwrite {other}, which this command uses; choose another name"
                )
        taken.append(path)


def _load(arguments: argparse.Namespace) -> MDP | MarkovGame:
    # In a question of reaching, --minimize is no statement about the file's rewards.
    is_reach = arguments.reach or arguments.reach_cost
    has_costs = arguments.minimize and arguments.file.suffix.lower() != ".npz" and not is_reach
    options = {
        name: getattr(arguments, name) for name in ("normalize", "encoding", "names", "decimal", "rewards", "labels")
    }
    model = load(arguments.file, arguments.discount, dtype=np.float64, minimize=bool(has_costs), **options)
    if not isinstance(model, MDP | MarkovGame):
        raise ValueError(f"{arguments.file} holds a solution, not a model")
    return model
