import contextlib

import pytest

import byways


@pytest.fixture
def location(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(location, tmp_path):
    """Starts a cluster on the test's location. Each call stops the cluster of the last."""
    with contextlib.ExitStack() as stack:

        def start(*shape, resume=location, **options):
            stack.close()
            cluster = byways.Cluster(
                *shape, resume=resume, activate=False, log_dir=tmp_path / "logs", **options
            )
            return stack.enter_context(cluster)

        yield start
