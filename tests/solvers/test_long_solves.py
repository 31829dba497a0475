import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import bellman_jax as bj
from bellman_jax.core import memory
from bellman_jax.solvers.staged import checkpoints, progress, stages

# Value iteration on a ring gains one digit in 2.3/(1-γ) sweeps. The same text runs here and in a child process.
RING = """
import jax, numpy as np, bellman_jax as bj
jax.config.update("jax_enable_x64", True)
def ring(discount, states=500):
    state = np.arange(states)[:, None, None]
    return bj.MDP.sparse((state + 1) % states, np.ones(state.shape), state[..., 0] == 0, discount)
"""
exec(RING, _defined := {})
ring = _defined["ring"]
SLOW = {"method": "value_iteration"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same(solution, expected):
    jax.tree.map(np.testing.assert_array_equal, solution, expected)


@pytest.fixture
def child():
    children = []

    def start(script, **options):
        children.append(subprocess.Popen([sys.executable, "-c", RING + script], **options))
        return children[-1]

    yield start
    for process in children:
        process.kill()
        process.communicate()


@pytest.fixture
def short_stages(monkeypatch):
    """Every stage is one iteration."""
    monkeypatch.setattr(stages, "sweeps_at", lambda *_: 1)


def test_a_killed_solve_resumes_to_the_uninterrupted_answer(tmp_path, child, capsys):
    # The child saves after each stage, and pauses between them so that it cannot finish first.
    process = child(f"""
import time
from bellman_jax.solvers.staged import checkpoints, stages
checkpoints._SHARE_OF_TIME = float("inf")
stages.sweeps_at = lambda *_: time.sleep(0.05) or 5
bj.solve(ring(0.9999), method="value_iteration", checkpoint={str(tmp_path)!r})
""")
    expected = bj.solve(ring(0.9999), progress=True, **SLOW)
    while not any(re.search(r"-([3-9]|\d\d+)\.orbax", name) for name in os.listdir(tmp_path)):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()  # In the middle of a save.
    assert process.wait() == -signal.SIGKILL
    capsys.readouterr()
    assert_same(bj.solve(ring(0.9999), checkpoint=tmp_path, progress=True, **SLOW), expected)
    assert 6 < int(re.search(r"iteration (\d+)", capsys.readouterr().err)[1]) < expected.iterations
    assert len(os.listdir(tmp_path)) == 1
    truth = 0.9999 ** (-np.arange(500) % 500) / (1 - 0.9999**500)
    assert np.abs(expected.value - truth).max() <= expected.error_bound


def test_ctrl_c_stops_a_solve_that_would_take_hours(child):
    process = child(
        """
import signal, sys
from bellman_jax.solvers.staged import progress
signal.signal(signal.SIGINT, signal.default_int_handler)
progress._SECONDS_UNTIL_SHOWN, sys.stderr.isatty = 0, lambda: True
bj.solve(ring(1 - 1e-8), method="value_iteration")
""",
        stderr=subprocess.PIPE,
    )
    shown = b""
    while b"bound" not in shown:
        shown += process.stderr.read1()
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_only_the_same_problem_resumes_and_other_files_are_left_alone(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir()
    for name in ("notes.txt", "1/data", "bellman-jax-notes", "x.orbax-checkpoint-tmp"):
        (tmp_path / name).write_text("mine")
    mine, mdp = contents(tmp_path), ring(0.9)
    expected = bj.solve(mdp, checkpoint=tmp_path, **SLOW)
    saved = contents(tmp_path)
    assert saved.items() > mine.items()
    nudged = np.array(mdp.reward)
    nudged[0] = np.nextafter(1, 2)
    for other in (ring(0.91), mdp.replace(reward=nudged), mdp.replace(reward=mdp.reward[::-1])):
        with pytest.raises(ValueError, match="another model"):
            bj.solve(other, checkpoint=tmp_path, **SLOW)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", 2)
        with pytest.raises(ValueError, match="in format 1"):
            bj.solve(mdp, checkpoint=tmp_path, **SLOW)
    assert contents(tmp_path) == saved
    assert_same(bj.solve(mdp, checkpoint=tmp_path, **SLOW), expected)
    assert contents(tmp_path).items() > mine.items()


def test_a_checkpoint_in_format_1_resumes(tmp_path, capsys):
    """It was saved after 20 iterations."""
    shutil.unpack_archive(Path(__file__).with_name("checkpoint_version1.zip"), tmp_path)
    solution = bj.solve(ring(0.9, 12), checkpoint=tmp_path, progress=True, **SLOW)
    assert re.search(r"iteration (\d+)", capsys.readouterr().err)[1] == "20"
    np.testing.assert_allclose(solution.value, 0.9 ** (-np.arange(12) % 12) / (1 - 0.9**12), rtol=1e-8)


@pytest.mark.usefixtures("short_stages")
def test_stages_leave_a_batch_of_games_as_it_was(tmp_path):
    mdp = bj.problems.garnet(0, 12, 3, 1, [0.1, 0.9, 0.9999])
    game = bj.MarkovGame.turn_based(mdp, np.arange(12) % 2 == 0)
    expected = bj.solve(game)
    assert len(set(expected.iterations.tolist())) > 1
    solution = bj.solve(game, checkpoint=tmp_path)
    np.testing.assert_array_equal(solution.iterations, expected.iterations)
    np.testing.assert_allclose(solution.value, expected.value, rtol=1e-12)


def test_average_reward_goes_on_from_a_failure(tmp_path, capsys):
    mdp = ring(1.0, 12)
    with pytest.raises(bj.ConvergenceError, match="after 20 iterations"):
        bj.solve_average(mdp, max_iterations=20, checkpoint=tmp_path, **SLOW)
    solution = bj.solve_average(mdp, checkpoint=tmp_path, progress=True, **SLOW)
    np.testing.assert_allclose(solution.gain, 1 / 12, atol=solution.error_bound)
    shown = capsys.readouterr().err
    assert re.search(r"iteration (\d+)", shown)[1] == "20"
    bounds = list(map(float, re.findall(r"bound (\S+),", shown)))
    assert bounds == sorted(bounds, reverse=True)
    assert "100%" in shown.splitlines()[-1]


def test_no_bar_is_written_to_a_file(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_UNTIL_SHOWN", 0)
    bj.solve(ring(0.9999), **SLOW)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("solve", [bj.solve, bj.solve_average])
def test_a_traced_solve_refuses_to_be_watched(solve, tmp_path):
    mdp = ring(0.9)
    with pytest.raises(ValueError, match="progress= needs a solve that is called directly"):
        jax.jit(lambda mdp: solve(mdp, progress=True))(mdp)
    with pytest.raises(ValueError, match="checkpoint= needs"):
        jax.jit(lambda: solve(mdp, checkpoint=tmp_path))()


def test_a_job_beyond_memory_is_refused_before_it_starts(monkeypatch):
    mdp = ring(0.9)
    with pytest.raises(MemoryError, match=r"this job needs about [\d,.]+ GB.*split it"):
        bj.solve_finite(mdp, 10**9)
    monkeypatch.setattr(memory, "host_bytes", lambda: 10**8)
    with pytest.raises(MemoryError, match=r"\(100000, 500, 1\) in float64 needs about 400 MB, and 100 MB are free"):
        ring(np.full(100_000, 0.9))


def test_calls_from_threads_agree_and_leave_nothing_behind(caplog):
    models = [ring(discount, 2) for discount in np.linspace(0.6, 0.9, 8)]

    def calls(mdp, count=100):
        return {float(bj.solve(mdp).value[0]) for _ in range(count)}

    calls(models[0])
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(calls, models))
    np.testing.assert_allclose([value for (value,) in values], 1 / (1 - np.linspace(0.6, 0.9, 8) ** 2))
    arrays, held = len(jax.live_arrays()), psutil.Process().memory_info().rss
    with jax.log_compiles():
        for mdp in models:
            calls(mdp, 1250)
    assert not caplog.records
    assert len(jax.live_arrays()) <= arrays
    assert psutil.Process().memory_info().rss - held < 2e6
