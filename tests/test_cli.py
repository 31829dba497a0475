import csv
import io
import json
import math
import re
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from file_cases import PRISM, write_files

import bellman_jax as bj
from bellman_jax.cli import main

# The two-state model, whose values at a discount of 0.9 are 18 and 20.
TWO_STATES = "state,action,next_state,probability,reward\na,left,a,1,1\na,right,b,1,0\nb,left,a,1,0\nb,right,b,1,2\n"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder with model.csv and model.tra."""
    write_files(tmp_path, {".csv": TWO_STATES} | PRISM)
    monkeypatch.chdir(tmp_path)

    def command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    yield command
    jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize(("options", "most"), [("", 1e-6), ("--successors 3 --dtype float32", 1e-2)])
def test_random_reports_speed_and_bound(run, options, most):
    text = run(f"random --count 16 --states 10 {options}").out
    assert re.search(r"device +\w+.*16 MDPs, 10 states.*\d MDPs a second.*compile time +\d", text, re.DOTALL)
    assert 0 < float(text.partition("worst bound")[2]) < most


def test_a_new_process_solves_a_float32_model_in_float64(run):
    bj.save("single.npz", bj.load("model.csv", 0.9, dtype=np.float32))
    table = subprocess.check_output([sys.executable, "-m", "bellman_jax", "solve", "single.npz"], text=True)
    assert table.endswith("\nstate  value  action\na         18  right\nb         20  right\n")
    assert float(re.search(r"error bound +(\S+)", table)[1]) < 1e-7


def test_a_new_process_reads_and_draws_a_table_without_pandas(run):
    line = "-X importtime -m bellman_jax solve model.csv --horizon 2 --first-step --format csv --plot values.svg"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, check=True)
    assert done.stdout == "state,value,action\na,2.0,left\nb,4.0,right\n"
    assert "pyarrow.lib" in done.stderr
    assert "pandas.core" not in done.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("model.csv --discount 0.9", {"value": [18, 20], "action": ["right", "right"]}),
        ("model.csv --discount 0 --temperature 1", {"policy(left)": [1 / (1 + 1 / math.e), 1 / (1 + math.e**2)]}),
        ("model.csv --horizon 2", {"time": [0, 0, 1, 1], "value": [2, 4, 1, 2]}),
        ("model.csv --average", {"gain": [2, 2], "bias": [0, 2]}),
        ("model.tra --discount 1 --minimize", {"value": [2, 0, 2]}),
        ("model.tra --reach-cost goal", {"value": [2, 0, 2], "action": ["flip", None, "walk"]}),
        ("model.tra --reach-cost 2", {"value": ["Infinity", "Infinity", 0]}),
        ("model.tra --reach 0 --minimize", {"value": [1, 0, 1]}),
    ],
)
def test_every_criterion(run, line, expected):
    rows = json.loads(run(f"solve {line} --format json").out, parse_constant=pytest.fail)["rows"]
    for column, cells in expected.items():
        assert [row[column] for row in rows] == pytest.approx(cells, abs=1e-6)


def test_a_batch_of_games_has_a_row_for_each_member(run):
    bj.save("game.npz", bj.MarkovGame.dense(np.ones((1, 2, 2, 1)), [[[3, -1], [-2, 2]]], [0, 0.5]))
    rows = list(csv.DictReader(io.StringIO(run("solve game.npz --format csv").out)))
    cells = [[float(row[column]) for column in ("member", "value", "opponent_policy(0)")] for row in rows]
    np.testing.assert_allclose(cells, [[0, 0.5, 0.375], [1, 1, 0.375]])


def test_names_stay_text(run, tmp_path):
    write_files(tmp_path, {".csv": TWO_STATES.replace("b,", "=1+1,").replace("right", "\x1b[2J\x9b\u202e")})
    shown = {form: run(f"solve model.csv --discount 0.9 --format {form}").out for form in ("table", "csv", "json")}
    assert all(text.replace("\n", "").isprintable() for text in shown.values())
    assert re.fullmatch(r"'=1\+1,[0-9.]+,\\x1b\[2J\\x9b\\u202e", shown["csv"].splitlines()[2])
    assert json.loads(shown["json"])["rows"][1]["action"] == "\x1b[2J\x9b\u202e"
    assert "\x1b" not in run("solve \x1b.csv --average").err + run("solve model.csv \x1b").err


def test_outputs_are_written_whole_or_not_at_all(run, tmp_path):
    assert run("solve model.csv --discount 0.9 -o values.npz --plot values.svg").status == 0
    np.testing.assert_allclose(bj.load("values.npz").value, [18, 20])
    assert "<!-- right -->" in (tmp_path / "values.svg").read_text()
    (tmp_path / "link.csv").symlink_to("model.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for line, message in {
        "model.csv --discount 0.9 --tol 1e-30 -o values.npz --plot values.svg": "did not converge",
        "model.csv --discount 0.9 -o values.npz --plot nowhere/values.svg": "nowhere/values.svg: No such file",
        "model.csv --discount 0.9 -o link.csv": "would overwrite model.csv",
        "model.tra --reach goal -o model.lab": "would overwrite model.lab",
    }.items():
        assert message in run(f"solve {line}").err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("random --count 0", "at least 1"),
        ("random --count 16 --states 10 --discount 2", "[0, 1]"),
        ("random --states 9999999", "GB"),
        ("solve absent.csv --average", "absent.csv: No such file"),
        ("solve model.lab --average", "must end in one of"),
        ("solve model.csv", "holds no discount. Pass --discount"),
        ("solve model.csv --discount 1.5", "[0, 1]"),
        ("solve model.csv --average --horizon 3", "not allowed with"),
        ("solve model.csv --average --discount 0.9", "--discount does not apply with --average"),
        ("solve model.csv --average --rewards model.srew", "--rewards does not apply to a .csv file"),
        ("solve model.csv --average --encoding utf-16", "such as --encoding cp1252"),
        ("solve model.csv --horizon 2000000000", "--first-step"),
        ("solve model.tra --reach gaol", "the labels are 'init', 'deadlock', 'goal'"),
    ],
)
def test_a_bad_request_gets_a_message_and_a_failing_status(run, line, message):
    result = run(line)
    assert (result.status > 0, result.out) == (True, "")
    assert message in result.err
