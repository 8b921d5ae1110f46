"""Faults for a cluster under `--repair`, each of which proves that it fired."""

import contextlib
import os
import signal
import threading

from support import freeze, send_fault, wait_until, wait_until_ready, worker_pid


def losses(cluster):
    return sum(slice_["losses"] for slice_ in cluster.status()["slices"])


def strike(cluster, index, number=signal.SIGKILL, host=0):
    """Returns once the proxy knows that the slice is lost."""
    wait_until_ready(cluster)
    before = losses(cluster)
    send_fault(worker_pid(cluster, index, host), number)
    wait_until(lambda: losses(cluster) > before, f"slice {index} to be lost")


def wait_until_safe(cluster):
    """Until every slice is back, and all that clients hold is in a snapshot with two copies."""
    wait_until_ready(cluster)

    def is_safe():
        repair = cluster.status()["repair"]
        return not (repair["under_way"] or repair["orders"] or repair["copying"])

    wait_until(is_safe, "a snapshot")


def wait_for_trouble(cluster):
    return wait_until(lambda: cluster.status()["repair"]["trouble"], "the status to warn")


def strike_together(cluster, *indices):
    """Kills a worker of each slice at one instant. Returns once the proxy knows of all."""
    before, victims = losses(cluster), [worker_pid(cluster, index) for index in indices]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            send_fault(victim, number)
    wait_until(lambda: losses(cluster) == before + len(indices), "every loss")


@contextlib.contextmanager
def frozen(pid):
    freeze(pid)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def replayed(cluster):
    """The number of calls in each repair so far."""
    events = (event for event in cluster.status()["events"] if event["event"] == "repaired")
    return [int(event["detail"].split()[-3]) for event in events]


@contextlib.contextmanager
def throttled(pid, share=0.9, cycle=0.1):
    """The process is stopped for this share of each cycle of some seconds, as under a CPU quota."""

    def throttle():
        while not done.wait((1 - share) * cycle):
            os.kill(pid, signal.SIGSTOP)
            done.wait(share * cycle)
            os.kill(pid, signal.SIGCONT)

    done, thread = threading.Event(), threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
