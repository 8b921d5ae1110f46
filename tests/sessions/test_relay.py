"""Sessions through a relay, while its link is cut, closed and silent."""

import os
import random
import re
import signal

import psutil
import pytest

import users
from support import TOKEN, bytes_in_use, heavy, running, send_fault, wait_until

WORK = """
    import jax.numpy as jnp
    rng, calls = np.random.default_rng(0), []
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    def note(x):
        calls.append(int(x))
        return x + 1
    count = jax.jit(lambda x: jax.pure_callback(note, x, x) if CALLBACKS else x + 1)
    add = jax.jit(lambda total, x: total + x.sum(), donate_argnums=0)
    number, total, expected = jnp.int32(0), jax.device_put(0, rows.update(spec=jax.P())), 0
    for step in range(40):
        value = rng.integers(0, 100, rng.choice([2, 2000, 200_000, 2_000_000]), np.int32)
        x = jax.device_put(value, rows)
        total, number, expected = add(total, x), count(number), expected + int(value.sum())
        assert np.array_equal(jax.device_put(x, may_alias=False), value)
    assert (int(total), int(number)) == (expected, 40)
    assert calls == list(range(40 * CALLBACKS))
    print("all is right")
"""
PAUSE = """
    w = jax.device_put(np.arange(1000))
    print("holding", int(w.sum()), "in", os.getpid())
    input()
    print("then", int((w + 1).sum()))
"""


def states(cluster):
    return [client["state"] for client in cluster.status()["clients"]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *map(heavy, range(1, int(os.getenv("BYWAYS_CUTS", 6))))])
def test_nothing_is_lost_or_repeated_wherever_the_cuts_fall(
    guarded, middlebox, through_relay, seed
):
    draw, plugin = random.Random(seed), seed % 2 == 0
    box = middlebox(guarded.address)
    script = f"    CALLBACKS = {plugin}; jax.devices(); input()" + WORK
    client = through_relay(box.address, script, plugin=plugin)
    wait_until(lambda: states(guarded) == ["connected"], "the session")
    box.budget = lambda: int(2 ** draw.uniform(3, 23))
    box.close()
    box.open()
    client.proceed()
    output = client.finish()
    assert "all is right" in output
    assert box.cuts > 30
    assert output.count("has dropped") - output.count("is back") in (0, 1)
    assert not states(guarded)


@pytest.mark.slow
def test_a_silent_link_detaches_the_session_and_status_shows_it(
    guarded, middlebox, through_relay, processes
):
    box = middlebox(guarded.address)
    client = through_relay(box.address, PAUSE)
    client.wait_for("holding")
    box.silence(True)
    client.proceed()
    wait_until(lambda: states(guarded) == ["detached"], "the proxy to notice")
    assert "detached for" in processes.byways("status", env=guarded.env).finish()
    client.wait_for("has dropped")
    box.silence(False)
    output = client.finish()
    assert "then 500500" in output
    assert (output.count("has dropped"), output.count("is back")) == (1, 1)


@pytest.mark.parametrize("victim", ["the client", "byways connect"])
def test_a_client_that_ends_is_freed_at_once(guarded, through_relay, victim):
    client = through_relay(guarded.address, PAUSE)
    client.wait_for("holding")
    assert any(bytes_in_use(guarded))
    if victim == "the client":
        os.kill(int(client.output.split()[-1]), signal.SIGKILL)
    else:
        client.terminate()
    wait_until(lambda: not states(guarded) and not any(bytes_in_use(guarded)), "it to be freed", 10)


@pytest.mark.slow
def test_an_operator_ends_a_detached_session(guarded, middlebox, through_relay, processes):
    box = middlebox(guarded.address)
    client = through_relay(box.address, PAUSE)
    client.wait_for("holding")
    box.close()
    wait_until(lambda: states(guarded) == ["detached"], "the proxy to notice")
    wrong = processes.byways("disconnect", "7", env=guarded.env).finish(1)
    assert "no client '7'. The clients are: 0 (127.0.0.1:" in wrong
    processes.byways("disconnect", "0", env=guarded.env).finish()
    wait_until(lambda: not any(bytes_in_use(guarded)), "its arrays to be freed")
    box.open()
    client.wait_for("an operator ended it")
    client.proceed()
    assert "then" not in client.finish(1).split("Traceback")[0]


@pytest.mark.slow
def test_a_session_is_kept_only_so_long(start_cluster, middlebox, through_relay):
    cluster = start_cluster(detach_timeout=2, activate=False)
    box = middlebox(cluster.address)
    client = through_relay(box.address, PAUSE, token=None)
    client.wait_for("holding")
    box.close()
    wait_until(lambda: not states(cluster), "the session to end")
    client.wait_for("could not be reached within its --detach-timeout")
    client.proceed()
    client.finish(1)


@pytest.mark.parametrize(
    ("signum", "words"),
    [(signal.SIGTERM, "it has stopped"), (signal.SIGKILL, "its port refuses connections")],
)
@pytest.mark.slow
def test_a_proxy_that_is_gone_is_named(start_cluster, through_relay, signum, words):
    cluster = start_cluster(activate=False)
    client = through_relay(cluster.address, PAUSE, token=None)
    client.wait_for("holding")
    send_fault(cluster.pids["proxy"], signum)
    client.wait_for(f"the proxy at {cluster.address} is gone")
    client.proceed()
    assert words in client.finish(1)


@pytest.mark.slow
def test_another_proxy_behind_the_tunnel_has_no_such_session(
    guarded, start_cluster, middlebox, through_relay
):
    other, box = start_cluster(token=TOKEN, activate=False), middlebox(guarded.address)
    again = "    import byways; input(); byways.connect(); print('anew', len(jax.devices()))"
    client = through_relay(box.address, PAUSE.partition("    input")[0] + again)
    client.wait_for("holding")
    box.close()
    box.target = other.address
    box.open()
    client.wait_for("it was restarted")
    client.proceed()
    assert "anew 1" in client.finish()


@pytest.mark.slow
@pytest.mark.heavy
def test_a_relay_holds_little_of_an_upload_that_cannot_leave(guarded, middlebox, through_relay):
    box = middlebox(guarded.address)
    script = """
        value = np.ones(400 << 20, np.uint8)
        print("ready", jax.devices())
        input()
        x = jax.device_put(value)
        print("equal", np.array_equal(jax.device_put(x, may_alias=False), value))
    """
    client = through_relay(box.address, script)
    client.wait_for("ready")
    box.silence(True)
    client.proceed()
    client.wait_for("has dropped")
    assert psutil.Process(client.pid).memory_info().rss < 200 << 20
    box.silence(False)
    assert "equal True" in client.finish()


def test_connect_starts_a_relay_that_ends_with_its_process(guarded, middlebox, processes):
    box = middlebox(guarded.address, record=True)
    first = f"    import byways; byways.connect('{box.address}', {TOKEN!r}); byways.connect()"
    client = processes.client({"BYWAYS_PLUGIN": "1"}, first + PAUSE)
    client.wait_for("holding")
    (relay,) = psutil.Process(client.pid).children()
    box.close()
    client.wait_for("has dropped")
    box.open()
    client.wait_for("is back")
    assert any(bytes_in_use(guarded))
    client.kill()
    wait_until(lambda: not (states(guarded) or running([relay])), "both to end", 10)
    assert TOKEN.encode() not in box.heard


@users.needs_root
@pytest.mark.slow
def test_a_relay_serves_its_owner_and_tells_another_user_why_not(guarded, processes):
    """Its owner is not root here, since root is always served."""
    script = f"become({users.OWNER}); main(['connect', '--target={guarded.address}'])"
    tunnel = processes.start(*users.script_as(script), env={"BYWAYS_TOKEN": TOKEN})
    tunnel.wait_for("export IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS=true")
    address = re.search(r"grpc://(.*)", tunnel.output)[1]
    refused = processes.start(*users.visit(users.OTHER, address)).finish()
    users.assert_refused(refused, tunnel, users.OWNER)
    assert not states(guarded)
    visit = users.visit(users.OWNER, address, ["stock", "status", "page"])
    served = users.answers(processes.start(*visit).finish())
    assert served["stock"] == "sum 28"
    assert "proxy on" in served["status"] and "<title>" in served["page"]


@users.needs_root
@pytest.mark.slow
def test_the_relay_of_a_notebook_serves_no_other_user(guarded, processes):
    script = f"""
        import byways
        byways.connect("{guarded.address}", {TOKEN!r})
        print(os.environ["JAX_BACKEND_TARGET"])
        input()
        print("got", jax.numpy.add(1, 2))
    """
    notebook = processes.client({}, script)
    notebook.wait_for("grpc://")
    address = re.search(r"grpc://(.*)", notebook.output)[1]
    refused = processes.start(*users.visit(users.OTHER, address)).finish()
    users.assert_refused(refused, notebook, owner=0)
    notebook.proceed()
    assert "got 3" in notebook.finish()
