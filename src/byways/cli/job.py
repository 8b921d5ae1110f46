"""`byways job`: submits workloads, and lists, follows, suspends, resizes or cancels them."""

import argparse
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from byways.base import logs
from byways.base.errors import BywaysError
from byways.base.files import write_atomically
from byways.base.logs import tell
from byways.base.topology import MAX_SLICES, check_count, plural, stand_in_notice
from byways.cli import flags
from byways.cli.foreign import add_foreign_flags
from byways.cli.workload_flags import WHERE, add_settings, open_engine, resolve
from byways.launch.engine import ENDED, Engine, Report, Status
from byways.launch.local.folder_engine import serving_elsewhere
from byways.launch.logs import print_logs
from byways.launch.spec.file import read_env_file, read_spec
from byways.launch.spec.layers import make_layer
from byways.launch.spec.settings import SSH
from byways.launch.spec.workload import SETTINGS, Workload, check_name
from byways.observe.render import table

TIMED_OUT = 124
_THEIR_ACTIONS = {"submit": ["create-pathways"], "cancel": ["delete"]}
_STATUSES = {status.lower(): {status} for status in Status} | {
    # The statuses that xpk, Google's workload launcher, accepts as filters.
    "everything": set(Status),
    "queued": {Status.PENDING, Status.SUSPENDED},
    "successful": {Status.SUCCEEDED},
    "finished": set(ENDED),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def action(
        function: Callable[[argparse.Namespace], int], about: str
    ) -> argparse.ArgumentParser:
        name = function.__name__.lstrip("_")
        aliases = _THEIR_ACTIONS.get(name, [])
        child = actions.add_parser(
            name, aliases=aliases, help=about, description=about, allow_abbrev=False
        )
        add_foreign_flags(child)
        child.set_defaults(action=function)
        if name in ("logs", "wait", "suspend", "resume", "resize", "cancel"):
            child.add_argument("workload", metavar="NAME", nargs="?", help="the workload")
            child.add_argument("--workload", "--name", dest="named", help=argparse.SUPPRESS)
        if name in ("submit", "wait"):
            about = f"stop waiting after this long, with status {TIMED_OUT}"
            child.add_argument("--timeout", type=_seconds, metavar="SECONDS", help=about)
        add_settings(child, SETTINGS if name == "submit" else WHERE)
        return child

    submit = action(_submit, "start a workload")
    submit.usage = "%(prog)s [SPEC] [OPTIONS] [-- PROGRAM ARGUMENT ...]"
    submit.set_defaults(trailing=[])
    add = submit.add_argument
    add("spec", nargs="?", type=Path, metavar="SPEC", help="a TOML or YAML file; flags win over it")
    add("--env-file", type=Path, metavar="PATH", help="KEY=VALUE on each line")
    add(
        "--wait",
        "--await-job-completion",
        action="store_true",
        help="show the command's output and exit with its status; headless: wait until Running",
    )
    flags.add(submit, flags.named("log_format"))
    add("--dry-run", action="store_true", help="print what would be submitted")
    add("--dry-run-out", "--output-manifest-file", type=Path, metavar="PATH", help="write it here")
    # gcluster's flag. It is ignored.
    add("--pathways", action="store_true", help=argparse.SUPPRESS)

    add = action(_list, "list workloads, with why they wait or failed").add_argument
    add("--status", "--filter-by-status", type=_statuses, help=f"one of {', '.join(Status)}")
    add(
        "--name-contains",
        "--filter-by-job",
        default="",
        metavar="TEXT",
        help="only those with this in their names",
    )
    add("--json", action="store_true", help="print JSON, for programs")

    add = action(_logs, "print a workload's logs").add_argument
    about = "all (the default), command, proxy, rm, head, worker, worker-S or worker-S-H"
    add("-c", "--component", default="all", help=about)
    add("--main-only", dest="component", action="store_const", const="command", help="the command")
    add("-f", "--follow", action="store_true", help="keep printing until the workload ends")

    action(_wait, "do what `submit --wait` does, for a workload that is already submitted")
    action(_suspend, "save a workload's arrays, and give its slices back; its clients wait")
    action(_resume, "carry on with a suspended workload, or with an ended one that has --resume")
    add = action(_resize, "add slices to a running workload, or remove its last ones").add_argument
    add(
        "--slices",
        "--num-slices",
        dest="wanted",
        type=int,
        metavar="N",
        help="how many it is to have",
    )
    add("--hostfile", dest="more", metavar="PATH", help="on ssh: add the machines that it lacks")
    action(_cancel, "end a workload and release its machines")


def run(options: argparse.Namespace) -> int:
    return int(options.action(options))


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _statuses(text: str) -> set[Status]:
    try:
        return set().union(*(_STATUSES[word.strip().lower()] for word in text.split(",")))
    except KeyError:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(Status)}") from None


def _engine(options: argparse.Namespace) -> Engine:
    options.workload = options.workload or options.named
    if not options.workload:
        raise BywaysError("name the workload, as in `byways job logs NAME`")
    check_name(options.workload)
    return open_engine(resolve(options))


def _submit(options: argparse.Namespace) -> int:
    if options.trailing:
        if options.command is not None:
            raise BywaysError("give --command, or a program after --, not both")
        options.command = make_layer([("command", options.trailing)])["command"]
    if options.timeout is not None and not options.wait:
        raise BywaysError("--timeout goes with --wait")
    layers = [read_spec(options.spec)] if options.spec else []
    layers += [read_env_file(options.env_file)] if options.env_file else []
    workload = resolve(options, *layers)
    workload = _with_log_format(workload, options.log_format)
    if workload.on == SSH:
        from byways.launch.ssh.engine import sized_by_hostfile

        workload = sized_by_hostfile(workload)
    workload.check()
    if not workload.accelerator and (
        notice := stand_in_notice(workload.shape_name, workload.platform)
    ):
        tell(notice)
    engine = open_engine(workload)
    if options.dry_run_out:
        write_atomically(options.dry_run_out, engine.render())
    elif options.dry_run:
        sys.stdout.buffer.write(engine.render().encode(errors="surrogateescape"))
    else:
        tell(f"submitted {workload.name} on {workload.on}: {engine.submit()}")
        if options.wait:
            return _await(engine, workload.name, options.timeout)
    return 0


def _with_log_format(workload: Workload, flag: str | None) -> Workload:
    """Passes the chosen log format on to the workload's processes, and returns the workload.

    Kubernetes pods get the format from the workload's `env`. On other engines the head inherits it
    from this process's environment.
    """
    variable = logs.FORMAT_VARIABLE
    if not (name := flag or workload.env.get(variable) or os.environ.get(variable)):
        return workload
    name = os.environ[variable] = logs.chosen_format(name)
    return dataclasses.replace(workload, env=workload.env | {variable: name})


def _wait(options: argparse.Namespace) -> int:
    engine = _engine(options)
    return _await(engine, options.workload, options.timeout)


def _await(engine: Engine, name: str, timeout: float | None) -> int:
    started, said = time.monotonic(), ""

    def settled(report: Report) -> bool:
        return report.ended or (report.headless and report.status is Status.RUNNING)

    def until(report: Report) -> bool:
        nonlocal said
        if not settled(report) and _describe(report) != said:
            tell(said := _describe(report))
        return settled(report) or (timeout is not None and time.monotonic() - started > timeout)

    goes_on = f"{name} goes on: end it with `byways job cancel {name} --on {engine.settings.on}`"
    try:
        report = print_logs(engine, name, "command", sys.stdout.buffer, until)
    except KeyboardInterrupt:
        tell(goes_on)
        raise
    if not settled(report):
        tell(f"the time is up, but {goes_on}")
        return TIMED_OUT
    if report.ended and not engine.await_release(name):
        tell(f"warning: {engine.settings.on} is still releasing the machines of {name}")
    tell(_describe(report))
    return report.exit_code or int(report.status in (Status.FAILED, Status.CANCELLED))


def _on_one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _describe(report: Report) -> str:
    reason = f": {_on_one_line(report.reason)}" if report.reason else ""
    return f"{report.name} is {report.status}{reason}"


def _list(options: argparse.Namespace) -> int:
    settings = resolve(options)
    for other in serving_elsewhere(settings):
        tell(f"these are on {settings.on}; `byways job list --on {other}` shows more")
    reports = [
        report
        for report in open_engine(settings).reports()
        if report.status in (options.status or Status) and options.name_contains in report.name
    ]
    reports.sort(key=lambda report: (report.created, report.name))
    if options.json:
        print(json.dumps([dataclasses.asdict(report) for report in reports], indent=2))
        return 0
    rows = [["NAME", "STATUS", "CREATION_TIME", "COMPLETION_TIME", "EXIT", "REASON"]]
    for r in reports:
        code = "-" if r.exit_code is None else str(r.exit_code)
        rows.append([r.name, r.status, r.created, r.completed or "-", code, _on_one_line(r.reason)])
    print(table(rows))
    return 0


def _logs(options: argparse.Namespace) -> int:
    until = (lambda report: report.ended) if options.follow else None
    print_logs(_engine(options), options.workload, options.component, sys.stdout.buffer, until)
    return 0


def _suspend(options: argparse.Namespace) -> int:
    engine, name = _engine(options), options.workload
    resume = f"`byways job resume {name} --on {engine.settings.on}`"
    try:
        engine.suspend(name)
    except KeyboardInterrupt:
        tell(f"{name} may be partly suspended: run this again, or {resume}")
        raise
    tell(f"{name} is suspended, and holds no slice. Its clients wait until {resume}")
    return 0


def _resume(options: argparse.Namespace) -> int:
    tell(_engine(options).resume(options.workload))
    return 0


def _resize(options: argparse.Namespace) -> int:
    engine = _engine(options)
    if options.wanted is not None:
        check_count("--slices", options.wanted, 1, MAX_SLICES)
    elif options.more is None:
        raise BywaysError("say how many slices it is to have with --slices N")
    if options.more is not None and engine.settings.on != SSH:
        raise BywaysError("--hostfile goes with --on ssh")
    slices = plural(engine.resize(options.workload, options.wanted, options.more), "slice")
    tell(f"{options.workload} now has {slices}, which clients see from their next connection")
    return 0


def _cancel(options: argparse.Namespace) -> int:
    engine, name = _engine(options), options.workload
    engine.cancel(name)
    if not engine.await_release(name):
        raise BywaysError(
            f"{name} is cancelled, but {engine.settings.on} is still ending its parts"
        )
    tell(f"{name} has ended, and holds no machine")
    return 0
