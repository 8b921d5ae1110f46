"""Workloads on plain machines: a real sshd in each of three network namespaces."""

import contextlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

import namespaces
import tutorial
from byways import BywaysError
from byways.launch.login_shell import through_sh
from byways.launch.ssh.hostfile import read_hostfile
from launchers import resuming, scenarios
from launchers.sites import AWKWARD, Site, eventually, need, short_folder
from support import BYWAYS, ROOT, running

BOOT = """
hostname "$1" && mount --bind "$2/passwd-$1" /etc/passwd &&
exec /usr/sbin/sshd -De -f "$2/sshd"
"""


class Lab(Site):
    """Each box has its own hostname, home folder and kind of login shell. `boxN` is 10.77.0.N."""

    def __init__(self, stack, folder):
        ssh = f"ssh -F {folder}/ssh"
        super().__init__(folder, on="ssh", ssh=ssh, state_dir=str(folder / "state"))
        self.network, self.servers = namespaces.Network(stack, 3), {}
        self.prefix = namespaces.inside(self.network.head)
        key = folder / "key"
        self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        path = f"PATH={Path(sys.executable).parent}:/usr/bin:/bin"
        (folder / "sshd").write_text(
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
            f"UsePAM no\nSetEnv PIP_NO_INDEX=1 PIP_CONFIG_FILE=/dev/null {path}\n"
        )
        (folder / "known").write_text("* " + key.with_suffix(".pub").read_text())
        hosts = "".join(f"Host box{n}\nHostName 10.77.0.{n}\n" for n in (1, 2, 3))
        (folder / "ssh").write_text(
            f"IdentityFile {key}\nUserKnownHostsFile {folder}/known\n{hosts}"
        )
        Path("/run/sshd").mkdir(exist_ok=True)
        others = Path("/etc/passwd").read_text().splitlines()[1:]
        for n, shell in enumerate(("sh", "fish", "tcsh"), 1):
            (home := folder / f"home{n}").mkdir()
            lines = [f"root:x:0:0::{home}:{shutil.which(shell)}", *others]
            (folder / f"passwd-box{n}").write_text("\n".join(lines) + "\n")
            stack.callback(self.power_off, n)
            self.boot(n)

    def boot(self, n):
        own = "unshare", "--uts", "--mount", "sh", "-c", BOOT, "sh", f"box{n}", self.folder
        command = [*namespaces.inside(self.network.hosts[n - 1]), *own]
        server = self.servers[n] = subprocess.Popen(command, stderr=subprocess.PIPE)
        assert b"listening" in server.stderr.readline()
        server.stderr.close()

    def processes_on(self, n):
        pids = subprocess.check_output(["ip", "netns", "pids", self.network.hosts[n - 1]]).split()
        return running(map(int, pids))

    def power_off(self, n):
        for process in self.processes_on(n):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.servers[n].wait()

    def leftovers(self, name):
        servers = {server.pid for server in self.servers.values()}
        remote = [p for n in (1, 2, 3) for p in self.processes_on(n) if p.pid not in servers]
        return super().leftovers(name) + remote

    def hostfile(self, text):
        (path := self.folder / "hosts").write_text(text)
        return f"--hostfile={path}"

    def status(self, name):
        return json.loads(
            self.run(*BYWAYS, "connect", name, "--", *BYWAYS, "status", "--json").stdout
        )


@pytest.fixture(scope="module")
def lab(no_process_is_left_behind):
    need("sshd", "ssh", "ssh-keygen", "ip", "unshare", "fish", "tcsh")
    with short_folder() as folder, contextlib.ExitStack() as stack:
        yield Lab(stack, folder)


@pytest.fixture
def site(lab):
    yield lab
    lab.cancel_all()


@pytest.mark.slow
@pytest.mark.heavy
def test_the_demo_runs_on_three_unequal_boxes_and_outlives_a_reboot(site, processes):
    hostfile = site.hostfile(
        "box1 devices=1\nroot@box2 slots=3  # the large one\nbox3 slice=1 devices=4\n"
    )
    demo = sys.executable, ROOT / "examples/train_transformer.py", "--steps=100000"
    site.job("submit", "--name=demo", hostfile, "--repair", "--worker-timeout=6", "--", *demo)
    follower = site.start(processes, "job", "logs", "demo", "--main-only", "--follow")
    follower.wait_for("step   10")
    assert "'data': 2, 'model': 4" in follower.output
    secret = (site.folder / "state/ssh/demo/secret").read_text()
    assert not any(secret in " ".join(process.cmdline()) for process in site.leftovers("demo"))

    site.power_off(2)
    eventually(lambda: "box2" in site.report("demo")["reason"], "the box to be named")
    steps = follower.output.count("step")
    site.boot(2)
    eventually(lambda: follower.output.count("step") > steps + 2, "further steps")
    assert "repaired slice 0" in site.job("logs", "demo", "-c", "proxy").stdout
    assert "serving as slice 0 host 1" in site.job("logs", "demo", "-c", "worker-0-1").stdout
    scenarios.cancel(site, "demo")


@pytest.mark.slow
def test_the_tutorial_moves_to_several_machines(site):
    tutorial.follow(
        site, "Move to several machines", leave_out="ssh setup"
    )  # No index is in reach.


@pytest.mark.slow
@pytest.mark.heavy
def test_a_cancelled_trainer_writes_its_last_checkpoint(site, tmp_path):
    scenarios.save_when_cancelled(site, tmp_path, site.hostfile("box1\nbox2\n"))


@pytest.mark.slow
def test_a_tunnel_serves_only_its_owner(site, processes):
    site.job("submit", "--name=mine", site.hostfile("box1 devices=2\n"), "--headless")
    scenarios.serve_only_the_owner(site, processes, "mine")


@pytest.mark.slow
@pytest.mark.heavy
def test_a_box_is_added_and_removed_and_nothing_outlives_a_killed_head(site, processes):
    site.job("submit", "--name=dev", site.hostfile("box1\n"), "--headless", "--wait")
    more = site.hostfile("box1\nbox2 devices=2\nbox3\n")
    scenarios.resize(site, processes, "dev", grow=[more], sizes=(1, 4))
    site.job("resize", "dev", more)
    worker = eventually(lambda: site.status("dev")["workers"][1:], "the slice")[0]
    assert (worker["hostname"], len(worker["devices"])) == ("box2", 2)
    os.kill(worker["pid"], signal.SIGKILL)
    eventually(lambda: site.status("dev")["slices"][1]["losses"], "the loss")
    eventually(lambda: len(site.status("dev")["workers"]) == 3, "a new worker")
    os.kill(int((site.folder / "state/ssh/dev/pid").read_text()), signal.SIGKILL)
    eventually(lambda: not site.leftovers("dev"), "everything to end", 20)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_run_goes_on_however_its_head_ends(site, processes):
    def kill_head():
        os.kill(int((site.folder / "state/ssh/long/pid").read_text()), signal.SIGKILL)

    training = resuming.Training(site, "long")
    resuming.end_in_every_way(training, processes, kill_head, site.hostfile("box1\nbox2\n"))


@pytest.mark.slow
@pytest.mark.heavy
def test_a_box_that_does_not_share_the_runs_folder_is_named(site):
    (own := site.folder / "own").mkdir()
    site.run("nsenter", "-m", "-t", site.servers[2].pid, "mount", "-t", "tmpfs", "tmpfs", own)
    flags = site.hostfile("box1\nbox2\n"), "--headless", f"--resume={own}/runs/a"
    complaint = site.job("submit", "--name=apart", *flags, status=1).stderr
    assert f"box2: it does not share {own}/runs/a" in complaint and "box1" not in complaint
    assert site.report("apart") is None and not list(own.iterdir())


@pytest.mark.slow
def test_setup_installs_once_and_every_unfit_box_is_named(site):
    wheel = site.folder / "byways-0.0.1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        keeper = 'print(\'{"versions": ["0.0.1", 1, "0.1"], "gpus": 0, "head": ""}\')'
        archive.writestr("byways/launch/ssh/keeper.py", keeper)
        info = "byways-0.0.1.dist-info"
        archive.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: byways\nVersion: 0.0.1\n"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    setup = *BYWAYS, "ssh", "setup", site.hostfile("box3\n"), f"--source={wheel}"
    assert f"box3: installed in {site.folder}/home3/" in site.run(*setup).stdout
    assert "box3: up to date" in site.run(*setup).stdout
    site.power_off(2)
    hostfile = site.hostfile("box1\nbox2\nbox3\n")
    complaint = site.job("submit", "--name=unfit", hostfile, "--headless", status=1).stderr
    site.boot(2)
    assert "2 of 3 machines" in complaint and "box1" not in complaint
    assert "box2: ssh: connect to host" in complaint
    assert "box3: it has Byways 0.0.1" in complaint and "byways ssh setup" in complaint
    assert site.report("unfit") is None


@pytest.mark.slow
@pytest.mark.heavy
def test_many_machines_behind_one_jump_host_lose_no_login(site):
    """A slow network keeps each login open for a second, so that they overlap."""
    slow = """bash -c 'trap "" HUP; exec 3<>/dev/tcp/%h/22; sleep 1; cat <&3 & cat >&3; kill $!'"""
    (config := site.folder / "ssh-far").write_text(
        f"Host far*\nHostName 10.77.0.2\nProxyCommand ssh -F {config} -W %h:22 jump\n"
        f"Host jump\nHostName 10.77.0.1\nProxyCommand {slow}\n"
        f"Host *\nInclude {site.folder}/ssh\n"
    )
    hostfile = site.hostfile("".join(f"far{n}\n" for n in range(16)))
    flags = f"--ssh=ssh -F {config}", "--head-address=10.77.0.254", "--worker-timeout=120"
    site.job("submit", "--name=far", hostfile, "--headless", "--wait", *flags)
    assert not re.search("kex_exchange|Connection (closed|reset)", site.job("logs", "far").stdout)


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh", "fish"])
def test_any_text_survives_any_login_shell(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed: run .ci/engines")
    generator, pieces = random.Random(0), [*AWKWARD, "!", "!!", "\\", "\\'", "%s", "\\0", "-", "~"]
    texts = ["".join(generator.choices(pieces, k=generator.randint(0, 8))) for _ in range(300)]
    command = through_sh(f"printf '%s\\0' {shlex.join(texts)}; cat; exit 7")
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    done = subprocess.run([shell, "-c", command], input=b"input", capture_output=True, env=env)
    assert (done.returncode, done.stdout.decode().split("\0")) == (7, [*texts, "input"])


def read(tmp_path, text, encoding="utf-8", **options):
    (path := tmp_path / "hosts").write_bytes(text.encode(encoding))
    return [[(b.host, b.devices) for b in group] for group in read_hostfile(path, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_as_people_save_it(tmp_path, encoding):
    text = (
        "# lab\r\n\r\n  a\tSlots = 2 max_slots=8 \r\nme@b.lab\xa0slice=3#new\r\nfe80::1 devices=4"
    )
    assert read(tmp_path, text, encoding) == [[("a", 2), ("fe80::1", 4)], [("me@b.lab", 0)]]
    assert read(tmp_path, "a\nb", encoding, slices=2, devices=3) == [[("a", 3)], [("b", 3)]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# nothing", "names no machine"),
        ("a\n-oProxyCommand=x", "line 2: '-oProxyCommand=x' is not"),
        ("a:22", "A port belongs in"),
        ("a,b", "is not [user@]host"),
        ("a gpus=2", "write devices=N or slice=N"),
        ("a devices=0", "devices must be"),
        ("a devices=2 slots=3", "two numbers"),
        ("a\na", "listed twice"),
    ],
)
def test_a_mistake_in_a_hostfile_is_named(tmp_path, text, words):
    with pytest.raises(BywaysError) as caught:
        read(tmp_path, text)
    assert words in str(caught.value)
