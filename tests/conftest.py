"""Tests run in float64 unless they ask otherwise, on four CPU devices, with strict promotion rules."""

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def float32_default():
    """JAX as it starts: float64 input is cast down."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def default_promotion():
    """The promotion rules that users' own code runs under."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each holds memory mappings, of which a process has only so many."""
    yield
    jax.clear_caches()
