import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests run few steps of many programs, so compiling is most of their time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
