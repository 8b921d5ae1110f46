"""The proxy's HTTP/1.1, its client, and the shape of a scrape."""

import asyncio
import contextlib
import http.client
import http.server
import json
import subprocess
import sys
import threading

import jax
import pytest
from prometheus_client.parser import text_string_to_metric_families

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.observe import http as routes
from byways.observe import remote
from byways.observe.http import HttpConnection, Response

# Dashboards and alerts are written against these.
METRICS = """
byways_build_info gauge version
dcn_transfer_latencies histogram kind slice
collective_end_to_end_latencies histogram slice
host_to_device_transfer_latencies histogram slice
device_to_host_transfer_latencies histogram slice
byways_program_seconds histogram slice
byways_transfer_bytes_total counter kind slice
byways_dispatches_total counter
byways_queue_depth gauge slice
byways_client_queue_depth gauge client
byways_clients gauge state
byways_slice_seconds_total counter activity slice
byways_client_device_seconds_total counter client
byways_client_share gauge client
byways_slow_host gauge host slice
byways_device_memory_bytes gauge device host slice
byways_device_memory_limit_bytes gauge device host slice
byways_client_memory_bytes gauge client
byways_memory_bytes gauge holder
byways_published gauge state
byways_compile_seconds histogram origin
byways_compile_cache_hits_total counter cache
byways_compile_cache_misses_total counter
byways_compile_failures_total counter
byways_compiling gauge
byways_slice_state gauge slice state
byways_slice_losses_total counter slice
byways_slice_placements_total counter slice
byways_slice_recovery_seconds histogram
byways_silent_workers gauge
byways_ready gauge
byways_resource_manager_connected gauge
byways_start_time_seconds gauge
"""
LIMITS = """
1e-05 2.5e-05 5e-05 0.0001 0.00025 0.0005 0.001 0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5
10 25 50 100 250 500 1000 +Inf
"""
POST = b"POST /a?b HTTP/1.1\r\nHost: localhost\r\nContent-Type: Application/JSON; charset=utf-8\r\n"


async def describe(request):
    token = request.token and request.token.hex()
    body = request.json() if request.body else None
    return Response.json({"path": request.path, "token": token, "body": body})


@contextlib.asynccontextmanager
async def connected(serve):
    loop = asyncio.get_running_loop()
    async with await loop.create_server(lambda: HttpConnection(serve), "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        with contextlib.closing(writer):
            yield reader, writer


def ask(data, serve=describe):
    """The status and the body, or None if the connection is dropped."""

    async def main():
        async with connected(serve) as (reader, writer):
            writer.write(data)
            with contextlib.suppress(ConnectionResetError):
                return await reader.read()

    if answer := asyncio.run(main()):
        head, _, body = answer.partition(b"\r\n\r\n")
        assert b"X-Content-Type-Options: nosniff" in head and b"default-src 'none'" in head
        return int(head.split()[1]), json.loads(body or "null")
    return None


def test_a_body_may_be_counted_or_chunked():
    expected = 200, {"path": "/a", "token": None, "body": [1, 2]}
    assert ask(POST + b"Content-Length: 5\r\n\r\n[1,2]GET /next") == expected
    assert (
        ask(POST + b"Transfer-Encoding: chunked\r\n\r\n2\r\n[1\r\n3\r\n,2]\r\n0\r\n\r\n")
        == expected
    )


def test_old_and_odd_requests():
    _, content = ask("GET / HTTP/1.0\r\nauthorization: Bearer é\r\n\r\n".encode())
    assert content["token"] == "é".encode().hex()
    assert ask(b"HEAD / HTTP/1.1\r\nHost: x\r\n\r\n") == (200, None)


@pytest.mark.parametrize(
    "rest", [b"Content-Length: -1", b"Host: another", b"Authorization : Bearer a-secret"]
)
def test_a_malformed_request_is_told_so(rest):
    status, content = ask(POST + rest + b"\r\n\r\n")
    assert status == 400 and "not valid HTTP/1.1" in content["error"]
    assert "a-secret" not in content["error"]


def test_long_foreign_and_unfinished_requests_are_dropped(monkeypatch):
    size = routes.MAX_REQUEST_BYTES
    assert ask(POST + b"Content-Length: %d\r\n\r\n" % size + b" " * size) is None
    assert ask(POST + b"X: " + b"x" * size) is None
    assert ask(b"\x16\x03\x01") is None
    monkeypatch.setattr(routes, "_DEADLINE_SECONDS", 0.05)
    assert ask(POST) is None


def test_a_route_that_fails_answers_500():
    async def fail(request):
        raise KeyError("a detail")

    answer = ask(POST + b"\r\n", fail)
    assert answer == (500, {"error": "the proxy failed on this request: see its log"})


def test_a_route_ends_with_its_connection():
    async def main():
        began = asyncio.get_running_loop().create_future()

        async def wait(request):
            began.set_result(asyncio.current_task())
            await asyncio.Event().wait()

        async with connected(wait) as (_, writer):
            writer.write(POST + b"\r\n")
            task = await began
        await asyncio.wait([task], timeout=30)
        assert task.cancelled()

    asyncio.run(main())


def test_a_token_goes_neither_through_http_proxy_nor_after_a_redirect(monkeypatch):
    class Redirect(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    paths = []
    with http.server.HTTPServer(("127.0.0.1", 0), Redirect) as server:
        address = Address(*server.server_address)
        monkeypatch.setenv("http_proxy", f"http://{address}")  # It would be sent the whole URL.
        monkeypatch.setenv("no_proxy", "")
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            with pytest.raises(BywaysError, match="is not a Byways proxy"):
                remote.call(address, "a-token", "/status")
        finally:
            server.shutdown()
            thread.join()
    assert paths == ["/status"]
    with pytest.raises(BywaysError, match=r"no cluster answers .* \(\[Errno \d+\] Connection ref"):
        remote.call(address, None, "/status")


def test_metrics_keep_their_names_types_labels_and_buckets(cluster):
    (jax.device_put(1) + 1).block_until_ready()
    with contextlib.closing(http.client.HTTPConnection(*cluster.address)) as connection:
        connection.request("GET", "/metrics")
        response = connection.getresponse()
        text = response.read().decode()
    assert response.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    expected = [line.split() for line in METRICS.strip().splitlines()]
    types = [line.split()[2:] for line in text.splitlines() if line.startswith("# TYPE")]
    assert types == [row[:2] for row in expected]
    for family, (name, kind, *labels) in zip(
        text_string_to_metric_families(text), expected, strict=True
    ):
        assert family.samples or name in ("byways_device_memory_limit_bytes", "byways_slow_host")
        assert all(sorted(sample.labels.keys() - {"le"}) == labels for sample in family.samples)
        if kind == "histogram":
            assert [s.labels["le"] for s in family.samples[:26]] == LIMITS.split()


def test_the_proxy_starts_without_the_libraries_of_its_routes():
    script = "import sys, byways.proxy.server, byways.observe.remote; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "byways.proxy.admin.routes" in modules
    assert not {"h11", "prometheus_client", "urllib.request"} & set(modules)
