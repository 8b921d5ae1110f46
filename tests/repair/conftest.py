import contextlib

import pytest

import byways
from byways.client.environment import pointed_at
from striking import wait_until_safe
from support import bytes_in_use, wait_until


@pytest.fixture(scope="module")
def start_shared(no_process_is_left_behind):
    """Starts a cluster for a module, whose workers its tests strike again and again."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(byways.Cluster(activate=False, **options))


@pytest.fixture(scope="module")
def repairing(start_shared):
    """2 slices x 2 hosts. No flag asks for repair."""
    return start_shared(slices=2, hosts=2, max_replay=2, worker_timeout=4)


@pytest.fixture
def cluster(repairing):
    """JAX in this process is a new stock client of it."""
    wait_until_safe(repairing)
    with pointed_at(repairing.env):
        yield repairing
    if not repairing.status()["clients"]:
        wait_until(lambda: not any(bytes_in_use(repairing)), "the workers to hold nothing")
