import pytest


@pytest.fixture
def numpyro():
    module = pytest.importorskip("numpyro")
    import jax

    with jax.enable_x64():
        yield module
