import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _unoptimized():
    """These models are tiny, so nearly all the time would go into optimising their programs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
