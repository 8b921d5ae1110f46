"""`byways cluster`, against a stand-in. Both are in a network namespace with no route out."""

import concurrent.futures
import ctypes
import json
import signal
import threading

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import namespaces
from launchers.director import METHODS, Director, check
from support import BYWAYS

WHERE = "--project=my-project", "--zone=us-east5-b"
CREATE = "create", "lab", "--topology=v6e-8", "--slices=3", "--reservation=mine", *WHERE


@pytest.fixture
def google(processes, tmp_path):
    """Its `run` starts the command."""
    if not namespaces.available():
        pytest.skip("needs root, iproute2 and namespaces")

    def listen_inside():
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        return Director()

    def run(*arguments, answer=b""):
        command = *namespaces.inside(namespace), *BYWAYS, "cluster", *arguments
        process = processes.start(*command, env=env)
        process.stdin.write(answer)
        process.stdin.close()
        return process

    with namespaces.namespace("cloud") as namespace:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Only its thread enters.
            server = pool.submit(listen_inside).result()
        url, forms = f"http://127.0.0.1:{server.server_port}/", serialization
        key = rsa.generate_private_key(65537, 2048)
        pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
        account = {
            "type": "service_account",
            "client_email": "robot@example.com",
            "project_id": "p",
        }
        account |= {"private_key": pem.decode(), "token_uri": f"{url}token"}
        (path := tmp_path / "account.json").write_text(json.dumps(account))
        env = {"GOOGLE_APPLICATION_CREDENTIALS": str(path), "no_proxy": "127.0.0.1"}
        env["CLOUDSDK_API_ENDPOINT_OVERRIDES_HYPERCOMPUTECLUSTER"] = url
        server.run = run
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        with server:
            yield server
            server.shutdown()
        thread.join()


def test_a_dry_run_needs_no_credentials_and_fits_the_schema(processes):
    output = processes.byways("cluster", *CREATE, "--dry-run").finish()
    assert "3 slices of v6e:2x4 (6 hosts)" in output
    assert "/projects/my-project/locations/us-east5/clusters?clusterId=lab" in output
    check(request := json.loads(output[output.index("{") :]), METHODS["create"]["request"])
    tpus = request["orchestrator"]["slurm"]["nodeSets"][0]
    assert tpus["staticNodeCount"] == "6"
    assert tpus["resourcePolicyConfig"] == {"acceleratorTopology": "2x4"}
    tpus["staticNodeCount"] = 6
    with pytest.raises(AssertionError):
        check(request, METHODS["create"]["request"])


@pytest.mark.parametrize("wrong", ["--zone=us-east5", "--project=../x", "--reservation=a b"])
def test_a_mistake_is_named(processes, wrong):
    output = processes.byways("cluster", *CREATE, wrong, "--dry-run").finish(1)
    assert f"{wrong.partition('=')[0]} is " in output and ": give " in output


@pytest.mark.slow
@pytest.mark.heavy
def test_it_asks_first_and_can_be_run_again_after_an_interruption(google):
    assert "add --yes" in google.run(*CREATE).finish(1)
    assert not google.changes
    google.stalled, google.refusals = True, [(503, "UNAVAILABLE")]
    first = google.run(*CREATE, answer=b"y\n")
    first.wait_for("createNetwork: in_progress")
    first.send_signal(signal.SIGINT)
    assert "run the same command again" in first.finish(128 + signal.SIGINT)
    second = google.run(*CREATE)
    second.wait_for("already begun")
    google.stalled = False
    assert "gcloud compute ssh lab-login-001" in second.finish()
    assert len(google.changes) == 2 and google.changes[0] == google.changes[1]
    assert "with other nodes" in google.run(*CREATE, "--slices=4").finish(1)

    assert '"reconciling": false' in google.run("describe", "lab", *WHERE).finish()
    google.clusters |= {f"other{n}": {"name": f"other{n}"} for n in range(4)}
    assert len(google.run("list", *WHERE).finish().splitlines()) == 1 + 5
    assert "/home" in google.run("delete", "lab", *WHERE, answer=b"n\n").finish(1)
    assert "lab is deleted" in google.run("delete", "lab", *WHERE, "--yes").finish()
    assert "nothing is left" in google.run("delete", "lab", *WHERE).finish()


@pytest.mark.slow
def test_google_s_refusals_come_with_a_remedy(google):
    for code, status, words in [
        (403, "PERMISSION_DENIED", "ask for the role"),
        (409, "ALREADY_EXISTS", "choose another name"),
        (429, "RESOURCE_EXHAUSTED", "more quota"),
    ]:
        google.refusals = [(code, status)]
        assert words in google.run(*CREATE, "--yes").finish(1)
    google.failure = {"code": 8, "message": "Quota 'CPUS' exceeded."}
    assert "'CPUS' exceeded. To mend that, ask for more" in google.run(*CREATE, "--yes").finish(1)
