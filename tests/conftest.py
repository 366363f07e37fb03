import pytest
from mock_model import MockModel
from support import LEASE, Cable, Processes

import killcord


@pytest.fixture
def operator(killcord_controller):
    return killcord_controller


@pytest.fixture
def cable(operator):
    cable = Cable()
    yield cable
    cable.close()


@pytest.fixture
def guard(cable):
    guard = killcord.connect(
        "prod/agent", watch=["tools", "jobs"], name="agent", lease=LEASE, url=cable.url
    )
    yield guard
    cable.mend()
    guard.close(timeout=2)


@pytest.fixture
def processes(operator, tmp_path):
    processes = Processes(tmp_path)
    yield processes
    processes.kill_all()


@pytest.fixture
def model():
    with MockModel() as model:
        yield model
