import pytest
from support.processes import PATIENCE


@pytest.fixture
def client(client, broker):
    """Every test ends with the container's invariants checked."""
    yield client
    with broker.connect() as checker:
        checker.check(timeout=PATIENCE)


@pytest.fixture
def peer(client, peer):
    """Peers are killed before that check."""
    return peer


@pytest.fixture
def served(client, monkeypatch):
    """Makes the test's broker the one that classes without a client find."""
    monkeypatch.setenv("TSTAGE_SOCKET", client.socket)
