import pytest

from tests.support.scripted import Server


@pytest.fixture
def server():
    with Server() as running:
        yield running
