"""A port that a test was given must still be free when its role binds it."""

import sys
from pathlib import Path

from support import ROOT, free_port


def test_neither_the_kernel_nor_another_test_process_hands_out_the_same_port(processes):
    ours = {free_port() for _ in range(5)}
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); import support;"
        "print(*(support.free_port() for _ in range(5)))"
    )
    output = processes.start(sys.executable, "-c", script).finish()
    ports = ours | set(map(int, output.splitlines()[-1].split()))
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert len(ports) == 10 and not any(first <= port <= last for port in ports)
