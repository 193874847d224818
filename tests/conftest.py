"""Fixtures for every test folder."""

import pytest

import tstage


@pytest.fixture
def broker():
    """A private broker that lasts for one test."""
    with tstage.Broker() as private:
        yield private


@pytest.fixture
def client(broker):
    with broker.connect() as connected:
        yield connected
