"""The places where workloads run, as a user's shell would see them."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from support import BYWAYS, ROOT

TOOLS = Path(os.environ.get("BYWAYS_ENGINE_TOOLS", "/var/tmp/byways-engine-tools"))
AWKWARD = "a 'b' \"c\" $HOME $(HOME) $$ `id` \\n %j\n  naïve 日本語 🚀 ; # {x}\t*"


def need(*programs):
    if os.geteuid() != 0:
        pytest.skip("the test beds need root")
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(TOOLS / "bin")])
    if missing := [program for program in programs if not shutil.which(program, path=path)]:
        pytest.skip(f"{', '.join(missing)} not installed: run .ci/engines")


def eventually(condition, what, timeout=120):
    """As `wait_until`, for conditions that each cost a process."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.5)
    return value


class Site:
    """This machine. `prefix` and `env` put a command on a test bed's network instead."""

    def __init__(self, folder, **defaults):
        self.folder, self.prefix = folder, []
        self.env = {"XDG_CONFIG_HOME": str(folder / "config")}
        (folder / "config/byways").mkdir(parents=True)
        content = json.dumps({"format": 1, "defaults": defaults})
        (folder / "config/byways/config.json").write_text(content)

    def run(self, *command, status=0, stdin=None):
        done = subprocess.run(
            [str(word) for word in (*self.prefix, *command)],
            env=os.environ | self.env,
            cwd=ROOT,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=240,
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def job(self, *arguments, status=0):
        return self.run(*BYWAYS, "job", *arguments, status=status)

    def start(self, processes, *arguments):
        return processes.start(*self.prefix, *BYWAYS, *arguments, env=self.env)

    def report(self, name):
        reports = json.loads(self.job("list", "--json").stdout)
        return next((report for report in reports if report["name"] == name), None)

    def leftovers(self, name):
        """What still runs for a workload. Other sites, beside this one, use the same names."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                log = Path(os.readlink(f"/proc/{process.pid}/fd/2"))
                if log.is_relative_to(self.folder.resolve()) and log.match(f"{name}/logs/*"):
                    found.append(process)
        return found

    def wait_until_released(self, name):
        deadline = time.monotonic() + 20
        while left := self.leftovers(name):
            assert time.monotonic() < deadline, f"{name} has left {left} for 20 s"
            time.sleep(0.5)

    def cancel_all(self):
        """What it prints, pytest shows beside a failure."""
        for report in json.loads(
            self.job("list", "--status=pending,running,suspended", "--json").stdout
        ):
            logs = self.job("logs", report["name"], status=None).stdout.splitlines()
            print(report, *[line for line in logs if " loss " not in line][-60:], sep="\n")
            self.job("cancel", report["name"])


class Bed(Site):
    def __init__(self, script, folder, **defaults):
        super().__init__(folder, **defaults)
        self.script, self.bed = ROOT / "tests/testbeds" / script, folder / "bed"

    def control(self, verb, *arguments):
        done = subprocess.run(
            [self.script, verb, self.bed, *arguments],
            env=os.environ | self.env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextlib.contextmanager
    def running(self):
        try:
            for line in self.control("up").splitlines():
                name, _, value = shlex.split(line)[1].partition("=")
                self.env[name] = value.replace("$PATH", self.env.get("PATH", os.environ["PATH"]))
            self.prefix = [self.script, "exec", self.bed]
            yield self
        finally:
            self.control("down")


@contextlib.contextmanager
def short_folder():
    """A test bed holds Unix sockets, whose paths must be short."""
    with tempfile.TemporaryDirectory(prefix="byways-", dir="/tmp") as folder:
        yield Path(folder)


def package_folders():
    return [Path(path) for path in sys.path if path.endswith("-packages")]


def python_folders():
    """What a pod must see to run this Python."""
    python = Path(sys.executable)
    folders = {sys.prefix, sys.base_prefix, ROOT, python.resolve().parent.parent}
    if python.is_symlink() and python.readlink().is_absolute():
        folders.add(python.readlink().parent.parent)
    folders |= {path for path in package_folders() if not path.is_relative_to(sys.prefix)}
    return sorted({str(f) for f in folders if not Path(f).is_relative_to("/usr")})
