import re
import subprocess
import sys

import pytest


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "bellman_jax", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("options", "most"), [((), 1e-6), (("--successors", "3", "--dtype", "float32"), 1e-2)])
def test_random_reports_speed_and_bound(options, most):
    result = run("random", "--count", "16", "--states", "10", *options)
    assert result.returncode == 0, result.stderr
    assert re.search(r"device +\w+.*16 MDPs, 10 states.*\d MDPs a second.*compile time +\d", result.stdout, re.DOTALL)
    assert 0 < float(result.stdout.partition("worst bound")[2]) < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--count", "0"), "at least 1"),
        (("--count", "2", "--discount", "2"), "[0, 1]"),
        (("--states", "9999999"), "GB"),
    ],
)
def test_a_bad_request_gets_a_message_and_no_traceback(options, message):
    result = run("random", *options)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
