import pytest

from .support import PATIENCE, Peer


@pytest.fixture
def client(client, broker):
    """Every test ends with the container's invariants checked."""
    yield client
    with broker.connect() as checker:
        checker.check(timeout=PATIENCE)


@pytest.fixture
def peer(client):
    """Starts a Peer, and kills it after the test."""
    started = []

    def start(function, *args):
        started.append(Peer(function, *args))
        return started[-1]

    yield start
    for each in started:
        each.close()
