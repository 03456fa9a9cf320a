import pytest

from tests.gateway.mock import Router, start_gateway


@pytest.fixture(scope="module")
def _servers():
    with Router() as router, start_gateway(router) as gateway:
        yield router, gateway


@pytest.fixture
def router(_servers):
    _servers[0].reset()
    return _servers[0]


@pytest.fixture
def gateway(_servers, router):
    return _servers[1]
