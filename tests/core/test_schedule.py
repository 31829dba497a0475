import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from reference import dense_values, densify

import bellman_jax as bj
from bellman_jax.core import host, schedule, threads
from bellman_jax.operators.choice import choose
from bellman_jax.solvers.iteration.job import make_job, solve_member


def job_of(mdp):
    return make_job(mdp, choose(mdp), None, "auto", None, None, True)


def assert_solves(mdp, value):
    for index in np.ndindex(mdp.batch_shape):
        table = densify(mdp.next_state[index[-1]], mdp.probability[index[-1]])
        expected = dense_values(table, np.asarray(mdp.reward[index]), float(mdp.discount[index]))
        np.testing.assert_allclose(np.asarray(value)[index], expected, rtol=1e-8)


@pytest.mark.parametrize("spread", [schedule.in_turn, schedule.side_by_side])
@pytest.mark.parametrize("states", [10, 300])
def test_both_schedules_solve_easy_and_hard_members(spread, states):
    mdp = bj.problems.garnet(0, states, 2, 1, [[0.5], [0.9999]], batch_shape=3)
    assert_solves(mdp, jax.jit(spread, static_argnums=0)(solve_member, job_of(mdp))[0].value)


def test_a_batch_too_large_to_go_side_by_side_goes_in_parts(monkeypatch):
    mdp = bj.problems.garnet(0, 10, 2, 1, batch_shape=5)
    monkeypatch.setattr(schedule, "_SIDE_BY_SIDE_BYTES", 2 * job_of(mdp).workspace)
    assert_solves(mdp, jax.jit(lambda job: schedule.side_by_side(solve_member, job))(job_of(mdp))[0].value)


def test_cuda_gets_the_members_side_by_side():
    traced = jax.jit(bj.solve).trace(bj.problems.random_dense(0, 11, 3, batch_shape=7))
    all_chains = "tensor<7x11x11xf64>"
    assert all_chains not in traced.lower().as_text()
    assert all_chains in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_large_batch_is_spread_over_threads(monkeypatch):
    mdp, calls = bj.problems.garnet(0, 64, 4, 3, batch_shape=131), []
    monkeypatch.setattr(threads, "on_all_cores", lambda *task: (calls.append(task), host.on_all_cores(*task)))
    assert_solves(mdp, bj.solve(mdp).value)
    assert calls[0][1] >= host.num_cores()


def test_large_members_are_passed_to_the_threads_one_by_one(monkeypatch):
    mdp, calls = bj.problems.garnet(0, 10, 2, 1, [[0.5], [0.9999]], batch_shape=3), []
    monkeypatch.setattr(schedule, "ENTRIES_WORTH_THREADS", 1)
    monkeypatch.setattr(threads, "_BYTES_WORTH_A_CALL", 1)
    monkeypatch.setattr(threads, "on_all_cores", lambda *task: (calls.append(task), host.on_all_cores(*task)))
    device = jax.devices("cpu")[-1]
    value = bj.solve(jax.device_put(mdp, device)).value
    assert_solves(mdp, value)
    assert (calls[-1][1], value.devices()) == (6, {device})


def test_an_error_in_any_task_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        host.on_all_cores(lambda task: 1 / (task - 5), 50)


@pytest.mark.parametrize(
    ("axis_type", "solve"),
    [(AxisType.Auto, bj.solve), (AxisType.Auto, jax.jit(bj.solve)), (AxisType.Explicit, jax.jit(bj.solve))],
)
def test_a_sharded_batch_is_solved_where_it_lies(axis_type, solve):
    mdp = bj.problems.garnet(0, 10, 2, 1, batch_shape=8)
    split = NamedSharding(jax.make_mesh((4,), ("members",), (axis_type,)), PartitionSpec("members"))
    value = solve(jax.device_put(mdp, split)).value
    assert_solves(mdp, value)
    assert len(value.devices()) == 4


def test_solve_runs_inside_shard_map():
    mdp, mesh = bj.problems.garnet(0, 10, 2, 1, batch_shape=8), jax.make_mesh((4,), ("members",), (AxisType.Auto,))
    solve = jax.shard_map(bj.solve, mesh=mesh, in_specs=PartitionSpec("members"), out_specs=PartitionSpec("members"))
    assert_solves(mdp, jax.jit(solve)(mdp).value)


@pytest.mark.parametrize(
    "build",
    [
        lambda: bj.problems.random_dense(0, 64, 8, batch_shape=4096),
        lambda: bj.problems.garnet(0, 256, 8, 5, batch_shape=4096),
    ],
)
def test_working_memory_is_a_small_part_of_the_model(build):
    memory = jax.jit(bj.solve).lower(jax.eval_shape(build)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.05 * memory.argument_size_in_bytes
