import pytest

from tests.gateway.mock import Router


@pytest.fixture
def router():
    with Router() as router:
        yield router
