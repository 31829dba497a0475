import jax
import pytest


@pytest.fixture
def unoptimized():
    """Halves the time to compile, for tests that take few steps and do not depend on the machine code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
