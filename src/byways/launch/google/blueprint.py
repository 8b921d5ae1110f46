"""Builds the request that has Google's Cluster Director create a Slurm cluster with TPUs."""

import re
from dataclasses import dataclass
from typing import Any

from byways.base.errors import BywaysError
from byways.base.topology import MAX_SLICES, check_count, plural
from byways.base.tpus import TpuShape

IMAGE = (
    "projects/clusterdirector-public-images/global/images/family/"
    "tpu-v6e-v5p-ubuntu2204-slurm2605-v20260902"
)
_HEAD, _LOGIN, _HOME_GB = "n2-highmem-32", "n2-standard-16", 18_000
_FORMS = {
    "NAME": (r"[a-z][a-z0-9]{0,9}", "up to 10 lower-case letters and digits, the first a letter"),
    "--project": (r"[a-z0-9][a-z0-9.:-]{0,99}", "a project's id"),
    "--zone": (r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", "a zone such as us-east5-b"),
    "--reservation": (
        r"(projects/[a-z0-9.:-]+/zones/[a-z0-9-]+/reservations/)?[a-z][a-z0-9-]{0,62}",
        "its name, or projects/PROJECT/zones/ZONE/reservations/NAME",
    ),
}


def checked(what: str, text: str) -> str:
    """Returns `text` stripped, or raises if it is not valid for the argument `what` ("--zone").

    The value becomes part of a URL or of a resource's name.
    """
    pattern, form = _FORMS[what]
    if not re.fullmatch(pattern, text := text.strip()):
        raise BywaysError(f"{what} is {text[:80]!r}: give {form}")
    return text


@dataclass(frozen=True)
class Blueprint:
    """The settings of a Slurm cluster to create on Google Cloud, and the API request for it."""

    name: str
    project: str
    zone: str
    tpu: TpuShape
    slices: int
    reservation: str

    def __post_init__(self) -> None:
        check_count("--slices", self.slices, 1, MAX_SLICES)

    def summary(self) -> list[str]:
        hosts = plural(self.slices * self.tpu.hosts, "host")
        return [
            f"{plural(self.slices, 'slice')} of {self.tpu} ({hosts}), from {self.reservation}",
            f"a head node ({_HEAD}) and a login node ({_LOGIN}), all with public addresses",
            f"a Lustre file system of {_HOME_GB:,} GB for /home, and the network {self.name}-net",
        ]

    def request(self) -> dict[str, Any]:
        project, zone, name = f"projects/{self.project}", self.zone, self.name
        reservation = self.reservation
        if "/" not in reservation:
            reservation = f"{project}/zones/{zone}/reservations/{reservation}"
        lustre = {
            "lustre": f"{project}/locations/{zone}/instances/{name}-lustre",
            "filesystem": "home",
            "capacityGb": str(_HOME_GB),
            "perUnitStorageThroughput": "500",
        }
        network = {"network": f"{project}/global/networks/{name}-net"}
        return {
            "networkResources": {"net": {"config": {"newNetwork": network}}},
            "storageResources": {"home": {"config": {"newLustre": lustre}}},
            "computeResources": {
                "tpu": {"config": {"newReservedInstances": {"reservation": reservation}}},
                "cpu": {"config": {"newOnDemandInstances": {"zone": zone, "machineType": _HEAD}}},
            },
            "orchestrator": {"slurm": self._slurm()},
        }

    def _slurm(self) -> dict[str, Any]:
        shared = {
            "enablePublicIps": True,
            "storageConfigs": [{"id": "home", "localMount": "/home"}],
        }
        disk = {"type": "pd-balanced", "sizeGb": "100"}

        def node_set(name: str, count: int, own_disk: dict[str, str]) -> dict[str, Any]:
            counts = {"staticNodeCount": str(count), "maxDynamicNodeCount": "0"}
            instance = {"computeInstance": {"bootDisk": disk | own_disk}}
            return {"id": name, "computeId": name, **counts, **instance, **shared}

        tpus = node_set("tpu", self.slices * self.tpu.hosts, {"type": "hyperdisk-balanced"})
        tpus["resourcePolicyConfig"] = {"acceleratorTopology": self.tpu.sides}
        login = {"count": "1", "zone": self.zone, "machineType": _LOGIN, "enableOsLogin": True}
        # `requeueExitCodes` is left out, since Slurm would requeue a mistyped job for ever. Byways'
        # own jobs ask for a requeue when they need one.
        return {
            "loginNodes": {**login, "bootDisk": disk, **shared},
            "nodeSets": [tpus, node_set("cpu", 1, {"image": IMAGE})],
            "partitions": [{"id": name, "nodeSetIds": [name]} for name in ("tpu", "cpu")],
            "defaultPartition": "tpu",
        }
