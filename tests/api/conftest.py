import pytest


@pytest.fixture
def pyplot():
    """Pyplot without a window. The test's figures are closed afterwards."""
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")
