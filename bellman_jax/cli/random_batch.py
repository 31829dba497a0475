"""`bellman-jax random`: how fast this machine solves a batch."""

import argparse
import time
from typing import Any

import jax

import bellman_jax as bj
from bellman_jax.cli.terminal import positive
from bellman_jax.core.host import num_cores
from bellman_jax.core.memory import require
from bellman_jax.solvers.iteration.methods import METHODS


def add_to(commands: Any) -> None:
    """Adds the command to a parser's `commands`."""
    summary = "make and solve a batch of random MDPs, and report the speed"
    random = commands.add_parser(
        "random", help=summary, description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    random.add_argument("--count", type=positive, default=4096, help="MDPs in the batch")
    random.add_argument("--states", type=positive, default=64, help="states in each")
    random.add_argument("--actions", type=positive, default=8, help="actions in each state")
    random.add_argument("--successors", type=positive, help="outcomes of each action; without it the MDPs are dense")
    random.add_argument("--discount", type=float, default=0.99, help="from 0 to below 1")
    random.add_argument("--dtype", choices=("float32", "float64"), default="float64", help="the float type")
    random.add_argument("--method", choices=METHODS, default="auto", help="the solver")
    random.add_argument("--tol", type=float, help="the largest acceptable error; without it, that of bellman_jax.solve")
    random.add_argument("--seed", type=int, default=0, help="seeds the batch")
    random.set_defaults(run=_random)


def _random(arguments: argparse.Namespace) -> None:
    jax.config.update("jax_enable_x64", arguments.dtype == "float64")
    count, states, actions, successors = arguments.count, arguments.states, arguments.actions, arguments.successors
    device = jax.devices()[0]
    float_bytes = 8 if arguments.dtype == "float64" else 4
    needed = (
        count
        * states
        * actions
        * (2 * float_bytes + (successors * (float_bytes + 4) if successors else states * float_bytes))
    )
    require(needed, "the batch", "lower --count or --states")
    if successors is None:
        mdp = bj.problems.random_dense(arguments.seed, states, actions, arguments.discount, batch_shape=count)
    else:
        mdp = bj.problems.garnet(arguments.seed, states, actions, successors, arguments.discount, batch_shape=count)

    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 6 and sum(seconds[1:]) < 1):
        started = time.perf_counter()
        solution = jax.block_until_ready(bj.solve(mdp, arguments.tol, arguments.method))
        seconds.append(time.perf_counter() - started)
    first, best = seconds[0], min(seconds[1:])
    kind = "dense" if successors is None else f"{successors} successors"
    print(f"device        {device.device_kind}" + (f", {num_cores()} cores" if device.platform == "cpu" else ""))
    print(f"batch         {count:,} MDPs, {states:,} states, {actions:,} actions, {kind}, {mdp.dtype}")
    print(f"speed         {count / best:,.0f} MDPs a second ({best:.3g} s for the batch)")
    print(f"compile time  {max(first - best, 0):.2f} s")
    print(f"worst bound   {float(solution.error_bound.max()):.2g}")
