"""Who gets in, and what a stranger's bytes can do."""

import contextlib
import http.client
import os
import random
import socket

import grpc
import jax
import psutil
import pytest

import byways
from byways.base.address import Address
from byways.observe import remote
from roles import Roles
from support import SENDS_THE_TOKEN, total
from wire_client import WireClient, WireError

TOKEN = "a-token-of-some-length"
NOBODY = 65534


def listening(pids):
    connections = [c for pid in pids for c in psutil.Process(pid).net_connections()]
    return {Address(*c.laddr) for c in connections if c.status == psutil.CONN_LISTEN}


def test_a_local_cluster_listens_on_loopback_and_shows_no_secret(cluster):
    assert total(jax.devices())
    assert {address.host for address in listening(cluster.pids.values())} == {"127.0.0.1"}
    secret = psutil.Process(cluster.pids["rm"]).environ()["BYWAYS_SECRET"]
    assert len(secret) >= 32
    assert secret not in str([psutil.Process(pid).cmdline() for pid in cluster.pids.values()])
    assert secret not in str([cluster.status(), cluster.env, dict(os.environ)])


def test_garbage_costs_only_its_connection(start_cluster):
    cluster, rng = start_cluster(), random.Random(0)
    x, pids = jax.device_put(1).block_until_ready(), cluster.pids
    openings = [b"", b"BYWAYS\0\2", b"BYWAYS\0\3", b"GET ", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
    addresses = listening(pids.values())
    assert len(addresses) == 3
    for address in addresses:
        for opening in openings:
            for size in (0, 5, 200, 300_000):
                with (
                    socket.create_connection(address) as sock,
                    contextlib.suppress(ConnectionError),
                ):
                    sock.sendall(opening + rng.randbytes(size))
    assert int(x + 1) == 2
    assert cluster.pids == pids


def test_an_oversized_message_is_refused_before_it_is_read(shared_cluster):
    client = WireClient(shared_cluster.address)
    with client, pytest.raises(grpc.RpcError, match="over the limit") as caught:
        client.channel.unary_unary("/xla.ifrt.proxy.GrpcIfrtService/GetVersion")(bytes(1 << 20))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
@pytest.mark.slow
def test_on_loopback_other_users_are_refused(shared_cluster, processes):
    script = f"""
        from byways.base.address import Address
        from byways.observe import remote
        from jax.extend.backend import ifrt_proxy
        import encodings.idna, urllib.request
        os.setuid({NOBODY})
        options = ifrt_proxy.ClientConnectionOptions()
        options.connection_timeout_in_seconds = 1
        for attempt in (
            lambda: ifrt_proxy.get_client({shared_cluster.target!r}, options),
            lambda: remote.call(Address(*{tuple(shared_cluster.address)}), None, "/status"),
        ):
            try:
                attempt()
            except Exception as error:
                print("refused:", error)
    """
    output = processes.client(shared_cluster.env, script).finish()
    refusals = [line for line in output.splitlines() if line.startswith("refused:")]
    assert ["only the Unix user who started it" in line for line in refusals] == [True, True]


def test_a_web_page_cannot_use_the_http_routes(shared_cluster):
    def answer(method, path, **headers):
        with contextlib.closing(http.client.HTTPConnection(*shared_cluster.address)) as connection:
            connection.request(method, path, b"{}", headers)
            return connection.getresponse().status

    assert answer("GET", "/status") == 200
    assert answer("GET", "/status", Host="rebound.example") == 403
    assert answer("POST", "/chaos", **{"Content-Type": "text/plain"}) == 400


def test_a_token_is_required_of_everyone_and_stays_out_of_logs(start_cluster, processes, tmp_path):
    cluster = start_cluster(token=TOKEN, activate=False, log_level="debug")
    for token, complaint in ((None, "sent none"), (TOKEN[::-1], "a wrong one")):
        with pytest.raises(WireError, match=complaint), WireClient(cluster.address, token):
            pass
        with pytest.raises(byways.BywaysError, match=complaint):
            remote.call(cluster.address, token, "/status")
    assert "got 3" in processes.client(cluster.env, SENDS_THE_TOKEN).finish()
    secret = psutil.Process(cluster.pids["rm"]).environ()["BYWAYS_SECRET"]
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert "refused client" in logs
    assert TOKEN not in logs + str(psutil.Process(cluster.pids["proxy"]).cmdline())
    assert secret not in logs


def test_a_role_with_another_secret_cannot_join(processes):
    roles = Roles(processes)
    manager = roles.manager()
    stranger = roles.worker(0, env={"BYWAYS_SECRET": "not-the-cluster-secret"})
    assert "another cluster secret" in stranger.finish(1)
    assert "joined" not in manager.output
    secret = os.path.join(os.environ["XDG_CONFIG_HOME"], "byways", "secret")
    assert os.stat(secret).st_mode & 0o077 == 0
