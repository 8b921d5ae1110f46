"""The loop that jaxlib runs for a GPU client, and for no other: it follows `WatchTasks`."""

import contextlib

import grpc

from byways.ifrt import ifrt_pb2 as pb

CONNECTED = 3


class TaskWatcher:
    def __init__(self, address):
        self._channel = grpc.insecure_channel(address)
        self.alive, self.aborted = set(), []

    def run(self):
        watch = self._channel.unary_unary(
            "/xla.coordination.CoordinationService/WatchTasks",
            pb.WatchTasksRequest.SerializeToString,
            pb.WatchTasksResponse.FromString,
        )
        version, before = -1, None
        with self._channel, contextlib.suppress(grpc.RpcError):
            while True:
                response = watch(pb.WatchTasksRequest(version_number=version))
                version, tasks = response.version_number, response.task_state
                for old, new in zip(before or tasks, tasks, strict=True):
                    assert old.task_id == new.task_id
                    if old.state == CONNECTED and old != new:
                        self.aborted.append(old.incarnation)
                self.alive, before = {t.incarnation for t in tasks if t.state == CONNECTED}, tasks
