"""The guard process, which runs a user's command and ends all its descendants with the launcher.

`children.Command` runs this module. The guard passes on the launcher's signals, and exits with the
command's status, as a shell would give it. For a workload, which sets `GRACE_VARIABLE`, SIGTERM
instead ends the command, and whichever of its processes outlast the grace are killed.
"""

import contextlib
import os
import signal
import sys
import time

from byways.base import process
from byways.base.process import END_SIGNAL, FORWARDED, GRACE_VARIABLE, shell_status

_BRIEF_SECONDS = 5.0
"""The seconds that leftover processes get to exit, once the command or its launcher has ended."""
_ECHO_SECONDS = 0.5
_ORPHAN_SECONDS = 0.2
"""The seconds between checks for newly adopted orphans, of which the kernel gives no notice."""
_SHELLS = {"sh", "dash", "bash", "zsh", "busybox"}


def _has_descendants() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:  # We adopt orphans, so with no child there is no descendant.
        return False
    return True


def _end_descendants(*signals: signal.Signals) -> None:
    for signum in signals:
        if not _has_descendants():
            return
        import psutil  # Imported late, since the command starts only after the guard's imports.

        descendants = psutil.Process().children(recursive=True)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.send_signal(signum)
        psutil.wait_procs(descendants, timeout=_BRIEF_SECONDS)


def _give_grace(seconds: float) -> None:
    """Send each of the command's programs one SIGTERM, and wait up to `seconds` for all to exit.

    A program's own children, such as data loaders, get their SIGTERM only once it has exited.
    """
    import psutil

    told: set[psutil.Process] = set()
    deadline = time.monotonic() + seconds
    while _has_descendants() and (left := deadline - time.monotonic()) > 0:
        programs = psutil.Process().children()
        for program in programs:
            if program in told:  # What a shell starts from now on is its own answer to the signal.
                continue
            told.add(program)
            with contextlib.suppress(psutil.Error):
                if os.path.basename(program.exe()) in _SHELLS:  # A shell passes no signal on.
                    programs += program.children()
            with contextlib.suppress(psutil.Error):
                # `tee` ends with its input. If it ended first, the program's next line would fail.
                if program.name() != "tee":
                    program.terminate()
        info = signal.sigtimedwait({signal.SIGCHLD, END_SIGNAL}, min(left, _ORPHAN_SECONDS))
        if info is not None and info.si_signo == END_SIGNAL:
            deadline = min(deadline, time.monotonic() + _BRIEF_SECONDS)


def _follow(command: int, launcher: int, signals: set[signal.Signals], grace: str | None) -> int:
    group_wide: dict[int, float] = {}
    while True:
        info = signal.sigwaitinfo(signals)
        if info.si_signo == END_SIGNAL:
            return 128 + signal.SIGTERM
        if info.si_signo == signal.SIGTERM and grace is not None:
            _give_grace(float(grace))
            _end_descendants(signal.SIGKILL)
            return 128 + signal.SIGTERM
        if info.si_signo == signal.SIGCHLD:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == command:
                    return shell_status(os.waitstatus_to_exitcode(reaped[1]))
        elif info.si_pid != launcher:
            # Ctrl-C reaches the whole group, command included, so skip the launcher's copy.
            group_wide[info.si_signo] = time.monotonic()
        elif time.monotonic() - group_wide.pop(info.si_signo, -_ECHO_SECONDS) > _ECHO_SECONDS:
            os.kill(command, info.si_signo)


def main(command: list[str]) -> int:
    signals = {*FORWARDED, END_SIGNAL, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    launcher, grace = os.getppid(), os.environ.pop(GRACE_VARIABLE, None)
    process.end_with_parent(END_SIGNAL)
    process.adopt_orphans()
    try:
        defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these.
        pid = os.posix_spawnp(command[0], command, os.environ, setsigmask=(), setsigdef=defaults)
    except OSError as error:
        print(f"byways: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        return _follow(pid, launcher, signals, grace)
    finally:
        _end_descendants(signal.SIGTERM, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
