"""`byways cluster`: creates, shows and deletes Slurm clusters with TPUs on Google Cloud."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from byways.base.errors import BywaysError
from byways.base.logs import printable, tell
from byways.base.tpus import parse_tpu
from byways.launch.google.blueprint import Blueprint, checked
from byways.launch.google.director import Director, Resource, collection, url_of
from byways.observe.render import table

_PROJECT_VARIABLE = "GOOGLE_CLOUD_PROJECT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def action(function: Callable[[argparse.Namespace], None], about: str) -> Callable[..., Any]:
        name = function.__name__.lstrip("_")
        child = actions.add_parser(name, help=about, description=about, allow_abbrev=False)
        child.set_defaults(action=function)
        add = child.add_argument
        if name != "list":
            add("name", metavar="NAME", help="the cluster")
        add("--project", metavar="ID", help=f"default: ${_PROJECT_VARIABLE}")
        add("--zone", required=True, help="such as us-east5-b")
        if name in ("create", "delete"):
            add("--dry-run", action="store_true", help="print the request, and send nothing")
            add("--yes", action="store_true", help="do not ask first")
        return add

    add = action(
        _create, "make a Slurm cluster with TPU slices, or wait for one that is being made"
    )
    add("--topology", required=True, metavar="SHAPE", help="of each slice, such as v6e:2x4")
    add("--slices", type=int, default=1, metavar="N", help="default: 1")
    add("--reservation", required=True, metavar="NAME", help="which holds the TPUs")
    action(_describe, "print a cluster, as JSON")
    action(_list, "list the clusters of the zone's region")
    action(_delete, "delete a cluster, with its file system")


def run(options: argparse.Namespace) -> int:
    project = options.project or os.environ.get(_PROJECT_VARIABLE, "")
    options.project, options.zone = checked("--project", project), checked("--zone", options.zone)
    if hasattr(options, "name"):
        options.name = checked("NAME", options.name)
    try:
        options.action(options)
    except KeyboardInterrupt:
        tell("whatever Google Cloud has begun goes on: run the same command again to follow it")
        raise
    return 0


def _confirm(options: argparse.Namespace, verb: str, things: Sequence[str]) -> None:
    tell(f"this will {verb}, in {options.project}:" + "".join(f"\n  {thing}" for thing in things))
    if not (options.yes or options.dry_run):
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise BywaysError("nothing was changed. To go on without this question, add --yes")


def _nodes(cluster: Resource) -> object:
    sets = cluster.get("orchestrator", {}).get("slurm", {}).get("nodeSets", ())
    return [
        (each.get("id"), each.get("staticNodeCount"), each.get("resourcePolicyConfig"))
        for each in sets
    ]


def _create(options: argparse.Namespace) -> None:
    name, where = options.name, (options.project, options.zone)
    reservation = checked("--reservation", options.reservation)
    plan = Blueprint(name, *where, parse_tpu(options.topology), options.slices, reservation)
    verb = "create these, which cost money until they are deleted"
    if options.dry_run:
        _confirm(options, verb, plan.summary())
        tell(f"POST {url_of(collection(*where))}?clusterId={name}")
        return print(json.dumps(plan.request(), indent=2))
    director = Director(*where)
    if (found := director.find(name)) is None:
        _confirm(options, verb, plan.summary())
        director.follow(director.create(name, plan.request()), tell)
    elif _nodes(found) != _nodes(plan.request()):
        raise BywaysError(f"{name} exists, with other nodes: choose another name, or delete it")
    elif operation := director.under_way(name):
        tell(f"following what has already begun on {name}")
        director.follow(operation, tell)
    director.await_ready(name)
    flags = f"--project {plan.project} --zone {plan.zone}"
    print(
        f"# {name} is ready. Log in, install Byways there, and submit:\n"
        f"gcloud compute ssh {name}-login-001 {flags} --tunnel-through-iap\n"
        "byways slurm setup --package 'jax[tpu]' --partition tpu --head-partition cpu\n"
        f"byways job submit --on slurm --name first --platform tpu --topology {plan.tpu} "
        f"--slices {plan.slices} --partition tpu --head-partition cpu --headless\n"
        f"# When you are done:\nbyways cluster delete {name} {flags}"
    )


def _describe(options: argparse.Namespace) -> None:
    if (found := Director(options.project, options.zone).find(options.name)) is None:
        raise BywaysError(f"there is no cluster {options.name}: see `byways cluster list`")
    print(json.dumps(found, indent=2))


def _list(options: argparse.Namespace) -> None:
    rows = [
        (
            printable(each["name"].rpartition("/")[2]),
            "changing" if each.get("reconciling") else "ready",
            printable(each.get("createTime", "-")),
        )
        for each in Director(options.project, options.zone).clusters()
    ]
    print(table([("NAME", "STATE", "CREATED"), *rows]))


def _delete(options: argparse.Namespace) -> None:
    name, where = options.name, (options.project, options.zone)
    things = [f"the cluster {name}, with its nodes and the network and storage that it has made"]
    things.append("so also everything in its /home")
    if options.dry_run:
        _confirm(options, "delete", things)
        return print(f"DELETE {url_of(collection(*where))}/{name}")
    director = Director(*where)
    if director.find(name) is None:
        return tell(f"there is no cluster {name}, so nothing is left to delete")
    operation = director.under_way(name)
    if operation is None or operation["metadata"].get("verb") != "delete":
        _confirm(options, "delete", things)
        operation = director.delete(name)
    director.follow(operation, tell)
    tell(f"{name} is deleted")
