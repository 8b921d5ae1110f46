"""Serves XLA's coordination service to a worker whose one PJRT client serves many gangs.

A gang is the hosts behind one list of devices that runs programs, and a formation is one attempt to
connect them.

Each worker answers its own client, so that none waits for another to start or ends with it:

- **Topology.** The other hosts are described as copies of this one, under their virtual numbers.
- **Incarnations.** XLA keys an NCCL clique by its devices and their hosts' incarnations, and aborts
  it when `WatchTasks` stops listing one of those. Here an incarnation names a *gang's formation*,
  and `GetAliveTasks` reports that of the gang which is about to launch. So each formation has its
  own cliques, and they can be aborted alone, with or without a death.
- **Keys.** NCCL's contain the incarnation, and go to that formation's store in the proxy.
"""

import re
import threading
from collections.abc import Sequence

from byways.base.errors import Code, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.platforms.keyvalues import KeyValues, Reader
from byways.platforms.xla.rendezvous import Answer, Rendezvous

MAX_GANGS = 256
"""The most lists of several devices, over all clients, that one host can serve at a time.

Each is listed to XLA as a task, and XLA wants the same number of tasks in every answer.
"""
_CONNECTED, _DISCONNECTED = 3, 2
_WATCH_SECONDS = 30.0
_TOPOLOGY = re.compile(r"(local|global)_topology/\w+(?:/([0-9]+))?$")
_ROOT = re.compile(r"root_process: [0-9]+; ")
"""A part to strip from NCCL's keys: hosts with different numbers of GPUs would disagree on it."""


class Coordinator:
    """The coordination service that one worker runs for its own PJRT client."""

    def __init__(self, devices: Sequence[range]) -> None:
        """`devices` has the global device ids of each host."""
        self._devices, self.hosts = devices, list(range(len(devices)))
        self._own: pb.LocalTopology | None = None
        self._changed = threading.Condition()
        self._slots = [0] * MAX_GANGS
        self._stores: dict[int, KeyValues] = {}
        self._version = 1
        self.sent = self.seen = 0
        """The last version of the task list that XLA was sent, and the last that it acted on."""
        self._watchers: list[Answer] = []
        self.launching = 0
        """The id (XLA's *incarnation*) of the NCCL cliques that the next launch is to use."""
        self._server = Rendezvous(self, WatchTasks=self._watch, GetAliveTasks=self._alive)
        self.address = self._server.address

    def admit(self, incarnation: int, keyvalues: KeyValues) -> None:
        """List `incarnation`, the id of a new set of NCCL cliques, as alive.

        This waits until XLA sees it, or else XLA would count those cliques as stale. NCCL's keys
        for them go to `keyvalues`.
        """
        with self._changed:
            if 0 not in self._slots:
                raise refusal(
                    f"this host has {MAX_GANGS} gangs already: use fewer clients or device lists",
                    Code.RESOURCE_EXHAUSTED,
                )
            self._stores[incarnation] = keyvalues
            version = self._replace(0, incarnation)
            if not self._changed.wait_for(lambda: self.seen >= version, _WATCH_SECONDS):
                raise refusal(
                    "this jaxlib does not watch its tasks, so a collective could not be aborted. "
                    "Install a supported jax on the workers",
                    Code.FAILED_PRECONDITION,
                )

    def dismiss(self, incarnation: int) -> int | None:
        """Stop listing the id `incarnation` as alive, so XLA aborts and frees its NCCL cliques.

        Returns the first version of the list without it, or None if it was not listed.
        """
        with self._changed:
            if self._stores.pop(incarnation, None) is None:
                return None
            return self._replace(incarnation, 0)

    def close(self) -> None:
        self._server.close()

    def put(self, key: str, value: bytes) -> None:
        if (match := _TOPOLOGY.search(key)) is None:
            if keyvalues := self._store_for(key):
                keyvalues.put(_ROOT.sub("", key), value)
        elif match[1] == "local":
            self._own = pb.LocalTopology.FromString(value)

    def get(self, key: str, reader: Reader) -> None:
        if (match := _TOPOLOGY.search(key)) is None:
            keyvalues = self._store_for(key)
            reader(None) if keyvalues is None else keyvalues.get(_ROOT.sub("", key), reader)
        elif match[1] == "local":  # Only host 0 asks, to assemble the global topology.
            reader(self._topology_of(int(match[2])).SerializeToString())
        else:
            hosts = map(self._topology_of, range(len(self._devices)))
            reader(pb.GlobalTopology(processes=hosts).SerializeToString())

    def _store_for(self, key: str) -> KeyValues | None:
        named = re.search(r"incarnations=\[([0-9]+)", key)
        return self._stores.get(int(named[1]) if named else self.launching)

    def _topology_of(self, host: int) -> pb.LocalTopology:
        """Describe `host` to XLA as having this host's kind of GPUs, with its own device ids.

        Each host gets a partition of its own, so that XLA numbers the devices in the order of
        hosts.
        """
        assert self._own is not None, "XLA describes itself before it asks about others"
        topology, own = pb.LocalTopology(), self._own.devices
        topology.CopyFrom(self._own)
        topology.process_id = topology.partition_index = host
        del topology.devices[:]
        for local, number in enumerate(self._devices[host]):
            device = topology.devices.add()
            device.CopyFrom(own[min(local, len(own) - 1)])
            device.local_device_ordinal, device.global_device_id = local, number
            device.partition_index = host
        return topology

    def _replace(self, old: int, new: int) -> int:
        self._slots[self._slots.index(old)] = new
        self._version += 1
        while self._watchers:
            self._send_tasks(self._watchers.pop())
        return self._version

    def _send_tasks(self, answer: Answer) -> None:
        tasks = [
            pb.TaskInfo(task_id=n, incarnation=held, state=_CONNECTED if held else _DISCONNECTED)
            for n, held in enumerate(self._slots)
        ]
        self.sent = self._version
        answer(pb.WatchTasksResponse(task_state=tasks, version_number=self._version))

    def _watch(self, message: bytes, answer: Answer) -> None:
        """Answer `WatchTasks`, which XLA calls again only after it has acted on the last answer."""
        with self._changed:
            self.seen = pb.WatchTasksRequest.FromString(message).version_number
            self._changed.notify_all()
            if self.seen < self._version:
                self._send_tasks(answer)
            else:
                self._watchers.append(answer)

    def _alive(self, message: bytes, answer: Answer) -> None:
        hosts = pb.GetAliveTasksRequest.FromString(message).task_ids
        incarnations = [self.launching] * len(hosts)
        answer(pb.GetAliveTasksResponse(alive_task_ids=hosts, incarnations=incarnations))
