import re

import pytest

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.client.environment import client_variables
from byways.launch.google.flags import Translation
from support import client_command, free_port


@pytest.mark.parametrize(
    ("theirs", "variables", "ours", "warned"),
    [
        (
            "--server_port=29001 --node_type=resource_manager --expected_instances=tpuv5:2x2x1,"
            "tpuv5:2x2x1 --gcs_scratch_location=/s --enable_gcs_olm",
            {"JOBSET_NAME": "j"},
            "resource-manager --port=29001 --slices=2",
            ["--gcs_scratch_location --enable_gcs_olm", "variables JOBSET_NAME"],
        ),
        (
            "proxy_server --server_port 29000 --gcs_scratch_location=/s --num_elastic_slices=1 "
            "--xla_cpu_use_x=true --virtual_slices=tpuv6e:2x4 --project_id=p --allow-anyone",
            {"PATHWAYS_HEAD": "head"},
            "proxy --resource-manager=head --port=29000 --virtual-slices=tpuv6e:2x4 "
            "--elastic-slices=1 --scratch=/s --batch --listen=0.0.0.0 --xla_cpu_use_x=true "
            "--allow-anyone",
            ["--project_id"],
        ),
        ("--server_port=29000", {}, "proxy --port=29000", ["listening only on 127.0.0.1"]),
        (
            "server --server_port=29001 --resource_manager_address=h:1",
            {"MEGASCALE_SLICE_ID": "3", "TPU_WORKER_ID": "1", "JOB_COMPLETION_INDEX": "2"},
            "worker --port=29001 --resource-manager=h:1 --slice=3 --host=1",
            [],
        ),
        (
            "--pathways_server_port=1 --nopathways_server_provides_devices "
            "--pathways_resource_manager_expected_num_worker_jobs=3",
            {},
            "resource-manager --port=1 --slices=3",
            [],
        ),
        ("-node_type=resource_manager -server_port 1", {}, "resource-manager --port=1", []),
        ("run -- x --server_port=1", {"PATHWAYS_HEAD": "h"}, "run -- x --server_port=1", []),
    ],
)
def test_translation(capsys, theirs, variables, ours, warned):
    assert Translation(theirs.split(), variables).arguments == ours.split()
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == len(warned)
    assert all(text in line for text, line in zip(warned, warnings, strict=True))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("worker --node_type=resource_manager", "does not fit"),
        ("--node_type=head", "is no role"),
        ("--pathways_device_type=NONE --pathways_resource_manager=h:1", "does not fit"),
        ("worker --pathways_ifrt_proxy_server_port=1", "does not fit `byways worker`"),
        ("--pathways_server_port=1 --server_port=2", "does not fit"),
        ("--node_type=resource_manager --resource_manager_address=h:1", "cannot honour"),
        ("--server_port=1 --pathways_head_address=h", "cannot honour --pathways_head_address"),
        ("resource-manager --instance_type=tpuv9:2x2", "unknown topology"),
        ("resource-manager --instance_type=tpuv5:2x2x1 --instance_count=x", "--instance_count"),
    ],
)
def test_contradictions_are_errors(flags, expected):
    with pytest.raises(BywaysError, match=expected):
        Translation(flags.split(), {})


def test_the_arguments_of_an_xpk_manifest_make_a_cluster(processes):
    port, env = free_port(), {"BYWAYS_SECRET": "s" * 32}
    member = [f"--resource_manager_address=127.0.0.1:{port}", "--server_port=0", "--v=1"]
    proxy = processes.byways("proxy", *member, env=env)
    worker = processes.byways(*member, env=env | {"MEGASCALE_SLICE_ID": "1"})
    shape = ["--instance_count=2", "--instance_type=tpuv5:2x2x1", "--listen=127.0.0.1"]
    manager = processes.byways(
        "--node_type=resource_manager", f"--server_port={port}", *shape, env=env
    )
    manager.wait_for("*** 1/2 Pathways Slices Now Ready ***")
    proxy.wait_for("Transition slice 1: unplaced -> placed")
    assert "each slice is 1 host x 4 devices" in worker.output
    assert "warning: ignoring --v=1" in worker.output


@pytest.mark.parametrize("flag", ["--resource-manager-address=h:1", "--flagfile=roles"])
def test_no_spelling_of_an_address_is_ignored(cli, flag):
    assert "cannot honour" in cli("--server_port=0", flag, status=1)


@pytest.mark.slow
def test_the_older_flags_make_a_cluster(processes, tmp_path):
    def role(flags, **variables):
        common = "--alsologtostderr", f"--pathways_tmp_dir_pattern={tmp_path}"
        env = {"BYWAYS_SECRET": "s" * 32, **variables}
        return processes.byways(*common, *flags.split(), env=env)

    port, server = free_port(), "--pathways_compilation_mode=compile_at_worker"
    role(
        f"{server} --pathways_server_port={port} --pathways_server_provides_devices=false "
        "--pathways_device_type=NONE --pathways_expected_instances=tpuv4:2x2x2 --listen=127.0.0.1"
    )
    proxy = role(
        "--v=0 --pathways_ifrt_proxy_server_port=0 --pathways_plaque_network=gcp "
        f"--pathways_ifrt_proxy_server_resource_manager=127.0.0.1:{port}"
    )
    for host in "01":
        member = f"--pathways_server_port=0 --pathways_resource_manager=127.0.0.1:{port}"
        role(f"{server} {member} --xla_enable_async_all_gather=true", JOB_COMPLETION_INDEX=host)
    proxy.wait_for("unplaced -> placed")
    address = Address.parse(re.search(r"status OK on (\S+)", proxy.output)[1], 0)
    client = client_command("""
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        print(jax.device_put(np.arange(8), rows).sum(), "on", jax.device_count())
    """)
    assert "28 on 8" in processes.start(*client, env=client_variables(address)).finish()
    assert list(tmp_path.glob("compilation-cache/*"))
