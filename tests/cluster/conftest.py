import itertools

import pytest
from hosts import Cluster
from installed import ON_ETCD, Killcord, Namespace

NUMBERS = itertools.count()


def pytest_collection_modifyitems(items):
    # One cluster serves them all, so what removes Killcord comes last.
    items.sort(key=lambda item: item.path.name == "test_uninstall.py")
    for item in items:
        item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def killcord(cluster):
    killcord = Killcord(cluster)
    killcord.install(*ON_ETCD)
    return killcord


@pytest.fixture
def namespace(killcord):
    made = []

    def make(guard="enforce"):
        made.append(Namespace(killcord, f"team-{next(NUMBERS)}", guard))
        return made[-1]

    yield make
    for it in made:
        it.kubectl("delete", "deployments,cronjobs,jobs,pods", "--all", "--timeout=60s")


@pytest.fixture
def team(namespace):
    return namespace()
