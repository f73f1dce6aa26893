import pytest


@pytest.fixture
def soak(request):
    """Whether to run at full size."""
    return request.config.getoption("soak")
