from collections.abc import Iterator

import pytest

from killcord import Client, testing


@pytest.fixture
def killcord_controller() -> Iterator[Client]:
    """A throwaway controller that `killcord.connect` finds, and an admin's client for it."""
    with testing.controller() as client:
        yield client
