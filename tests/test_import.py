import subprocess
import sys

SCRIPT = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
import bellman_jax
assert {name: jax.config.values[name] for name in before[0]} == before[0]
assert dict(os.environ) == before[1]
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""


def test_importing_changes_no_setting_and_starts_no_backend():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
