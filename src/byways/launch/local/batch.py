"""Runs one command against a local cluster, for `byways run`."""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from byways.base import logs
from byways.base.children import Command
from byways.base.errors import BywaysError
from byways.base.process import relaxed_timers
from byways.client.environment import client_defaults
from byways.launch.local.cluster import Cluster
from byways.launch.local.head import COMMAND_GRACE_SECONDS
from byways.launch.spec.cluster import ClusterSpec
from byways.protocol.hardware import CPU

_POLL_SECONDS = 0.2
_QUICK_WORKERS = 16


def run_command(cluster: Cluster, command: Sequence[str]) -> int:
    """Starts the cluster, runs the command, and returns its status. Only for the main thread."""
    try:
        cluster.begin()
        if not _starts_surely(cluster.spec):
            cluster.wait_until_ready()
        return _run(cluster, command)
    finally:
        cluster.stop()


def _starts_surely(spec: ClusterSpec) -> bool:
    """Whether the cluster is sure to start quickly, so that the command need not wait for it.

    That is so if it has few workers, and no setting that one of its processes might refuse.
    """
    may_refuse = spec.platform != CPU or spec.has_storage or spec.xla_flags or spec.preload
    return not may_refuse and spec.workers <= _QUICK_WORKERS


def _run(cluster: Cluster, command: Sequence[str]) -> int:
    with relaxed_timers():
        child = Command.in_foreground(command, {**client_defaults(), **os.environ, **cluster.env})
    exited, cut_short = threading.Event(), threading.Event()

    def end_with_cluster() -> None:
        try:
            cluster.wait_until_ready(lambda: not exited.is_set())
        except BywaysError:
            child.end()
            raise
        while not exited.wait(_POLL_SECONDS):
            if cluster.wait(0) is not None and not exited.wait(COMMAND_GRACE_SECONDS):
                cut_short.set()
                return child.end()

    with ThreadPoolExecutor(1, "byways-batch") as pool:
        watching = pool.submit(end_with_cluster)
        try:
            status = child.status()
        finally:
            exited.set()
        watching.result()
    if failure := cluster.wait(0):
        if cut_short.is_set() or status == 0:
            raise BywaysError(failure)
        logs.say("run", logging.ERROR, failure)
    return status
