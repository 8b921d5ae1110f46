import contextlib
import functools
import gc
import os
import signal

# Before jax is imported. Without the first, the client asks a cloud's metadata server for ALTS.
os.environ["IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault(
    "BYWAYS_PLUGIN", "0"
)  # Tests use the stock client, unless they say otherwise.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Otherwise its threads spin as each process starts.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for name in ("JAX_BACKEND_TARGET", "BYWAYS_TOKEN", "BYWAYS_SECRET"):
    os.environ.pop(name, None)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import jax  # noqa: E402
import psutil  # noqa: E402
import pytest  # noqa: E402

import byways  # noqa: E402
from byways.base import process  # noqa: E402
from byways.client.environment import pointed_at  # noqa: E402
from support import Processes, bytes_in_use, end_sessions, running, wait_until  # noqa: E402


def pytest_configure(config):
    if config.option.platform != "cpu":
        byways.Cluster = functools.partial(byways.Cluster, platform=config.option.platform)


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left_behind(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    process.adopt_orphans()
    gc.freeze()  # Tests that count memory collect often, and need not look at the modules.
    with process.relaxed_timers():  # As under `byways run`, so that idle clients take no core.
        yield
    wait_until(lambda: not running(psutil.Process().children(recursive=True)), "all to end", 20)


@pytest.fixture(scope="session")
def lasting_cluster(no_process_is_left_behind):
    with byways.Cluster(slices=2, hosts=2, devices=2, repair=False, activate=False) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(lasting_cluster):
    """2 slices x 2 hosts x 2 devices, for tests that break nothing, and may count its bytes."""
    lasting_cluster.status()  # If an earlier test broke it, JAX would take minutes to give up.
    yield lasting_cluster
    gc.collect()  # Files run in any order, and some count these bytes.
    wait_until(lambda: not any(bytes_in_use(lasting_cluster)), "the workers to hold nothing")
    end_sessions(lasting_cluster)  # JAX may keep an old backend, and with it sidecars and gangs.


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    """The shared cluster, with JAX in this process as a new client of it."""
    with pointed_at(shared_cluster.env):
        yield shared_cluster
        for array in jax.live_arrays():
            array.delete()


@pytest.fixture(scope="module", autouse=True)
def memory_is_given_back():
    yield
    process.return_freed_memory()


@pytest.fixture
def devices(cluster):
    return jax.devices()


@pytest.fixture
def processes(tmp_path):
    """Starts processes whose output goes to files, and kills them when the test ends."""
    started = Processes(tmp_path)
    yield started
    started.kill_all()


@pytest.fixture
def start_cluster(tmp_path):
    """Starts a cluster of this test's own, with JAX in this process as its client."""
    with contextlib.ExitStack() as stack:
        yield lambda *shape, **options: stack.enter_context(
            byways.Cluster(*shape, log_dir=tmp_path, **options)
        )
