"""Network namespaces of the tests' own, with no route out."""

import contextlib
import functools
import os
import shutil
import subprocess

import pytest


@functools.cache
def available():
    return bool(shutil.which("ip") and os.geteuid() == 0) and not subprocess.call(
        ["unshare", "--net", "true"], stderr=subprocess.DEVNULL
    )


needs_namespaces = pytest.mark.skipif(not available(), reason="needs root, iproute2 and namespaces")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def namespace(label):
    """Yields its name. It has loopback and nothing else."""
    name = f"byways-{os.getpid()}-{label}"
    ip(f"netns add {name}")
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")


def inside(name):
    """What goes before a command to run it there."""
    return ["ip", "netns", "exec", name]


class Network:
    """A head and some hosts, each in a namespace, on one bridge."""

    def __init__(self, stack, hosts):
        self.head, self.head_ip = stack.enter_context(namespace("head")), "10.77.0.254"
        self.hosts = [stack.enter_context(namespace(f"host{n}")) for n in range(hosts)]
        ip(f"-n {self.head} link add bridge0 up type bridge")
        ip(f"-n {self.head} address add {self.head_ip}/24 dev bridge0")
        for n, host in enumerate(self.hosts):
            ip(f"-n {self.head} link add port{n} type veth peer name eth0 netns {host}")
            ip(f"-n {self.head} link set port{n} master bridge0 up")
            ip(f"-n {host} address add 10.77.0.{n + 1}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")

    def cut_off(self, host):
        """Its packets vanish, and neither end is told."""
        ip(f"-n {self.head} link set port{host} nomaster")

    def separate_hosts(self):
        """They reach the head, and not one another."""
        for n in range(len(self.hosts)):
            ip(f"-n {self.head} link set port{n} type bridge_slave isolated on")

    def heal(self):
        for n in range(len(self.hosts)):
            ip(f"-n {self.head} link set port{n} master bridge0")
            ip(f"-n {self.head} link set port{n} type bridge_slave isolated off")
