"""Local workers and compilers are forks of one process, and a command starts beside them."""

import contextlib
import os
import signal
import sys

import psutil
import pytest

from support import (
    client_command,
    compilers,
    freeze,
    running,
    send_fault,
    template_of,
    wait_until,
    wait_until_ready,
)

SUM = "print('sum', jax.jit(lambda x: x.sum() * {})(np.ones(4)), 'on', jax.device_count())"


def _template_under(run):
    for child in psutil.Process(run.pid).children():
        with contextlib.suppress(psutil.Error):
            if "byways.cli.template" in child.cmdline():
                return child
    return None


@pytest.mark.slow
def test_a_cluster_outlives_its_template_and_still_replaces_its_processes(
    start_cluster, processes, tmp_path
):
    cluster = start_cluster(hosts=2, activate=False)
    pids, template = cluster.pids, template_of(cluster)
    assert set(pids) == {"proxy", "rm", "worker-0-0", "worker-0-1"}
    assert "--host=1" in psutil.Process(pids["worker-0-1"]).cmdline()
    assert "worker 0/1" in (tmp_path / "worker-0-1.log").read_text()
    assert not (tmp_path / "template.log").read_text()
    (compiler,) = compilers(cluster)

    template.kill()
    wait_until(lambda: not running([template]), "the template to end")
    assert "sum 8.0 on 2" in processes.client(cluster.env, SUM.format(2)).finish()
    assert cluster.pids == pids

    compiler.kill()
    os.kill(old := pids["worker-0-0"], signal.SIGKILL)
    wait_until(lambda: cluster.pids.get("worker-0-0", old) != old, "a new worker")
    wait_until_ready(cluster)
    assert "sum 12.0 on 2" in processes.client(cluster.env, SUM.format(3)).finish()

    everyone = [*cluster.pids.values(), *compilers(cluster), template_of(cluster)]
    freeze(pids["worker-0-1"])  # It is an orphan, and cannot end by itself.
    cluster.stop()
    wait_until(lambda: not running(everyone), "every process to end", 5)


@pytest.mark.slow
def test_processes_start_afresh_if_the_template_has_a_thread(processes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, threading, time\n"
        "if 'byways.cli.template' in sys.orig_argv:\n"
        "    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    command = client_command(SUM.format(2))
    output = processes.byways("run", "--", *command, env={"PYTHONPATH": path}).finish()
    assert "a library has started a thread" in output
    assert "sum 8.0 on 1" in output


@pytest.mark.parametrize("signum", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.slow
def test_a_command_starts_at_once_and_gets_a_whole_cluster_or_ends(processes, tmp_path, signum):
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "if 'byways.cli.template' in sys.orig_argv: signal.raise_signal(signal.SIGSTOP)"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    script = f"echo begun; {sys.executable} -m byways status; echo ended"
    run = processes.byways("run", "--slices=2", "--", "sh", "-c", script, env={"PYTHONPATH": path})
    run.wait_for("begun")
    template = wait_until(lambda: _template_under(run), "the template")
    wait_until(lambda: template.status() == psutil.STATUS_STOPPED, "the template to stop")
    send_fault(template.pid, signum)
    if signum == signal.SIGCONT:
        assert "2/2 slices ready" in run.finish()
    else:
        assert "because its template was killed by signal 9" in run.finish(1)
