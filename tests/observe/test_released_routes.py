"""`released_routes.txt` is what `offered` found in release 0.1.0: do not edit it."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import byways
from scraping import get
from support import client_command, wait_until

WORK = """
x = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(jax.device_count()))
moved = jax.device_put(jax.device_put(np.ones(1 << 16), jax.devices()[0]), jax.devices()[-1])
print(np.asarray(x).sum(), np.asarray(moved).sum())
sys.stdin.read()
"""


def fields(path, value):
    """The path and type of everything in some JSON that is not null."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from fields(f"{path}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            yield from fields(f"{path}[]", each)
    elif value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def offered(cluster):
    """The routes, their fields and the metrics' series."""
    url, found = f"http://{cluster.address}", set()
    for route in ("/", "/healthz", "/readyz"):
        found.add(f"{route} answers {get(url + route)[0]}")
    for route in ("/status", "/status/live", "/reach", "/scratch"):
        found.update(fields(route, json.loads(get(url + route)[1])))
    for family in text_string_to_metric_families(get(f"{url}/metrics")[1]):
        found.update(f"{family.type} {each.name} {sorted(each.labels)}" for each in family.samples)
    return found


@pytest.mark.slow
def test_every_route_field_and_series_is_still_there():
    released = set(Path(__file__).with_name("released_routes.txt").read_text().splitlines())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        byways.Cluster(2, device_memory="1GiB", activate=False) as cluster,
        subprocess.Popen(client_command(WORK), env=os.environ | cluster.env, **pipes) as client,
    ):
        assert client.stdout.readline() == b"4.0 65536.0\n"
        found = set()
        # Timings reach the proxy with the workers' heartbeats.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: found.update(offered(cluster)) or released <= found, "them", 20)
        assert not released - found
