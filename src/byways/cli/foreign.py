"""Handles the flags of Google's launchers, xpk and gcluster, that match no Byways setting.

Such a flag is either ignored with a warning, or refused with advice on what to use instead.
"""

import argparse
from collections.abc import Sequence
from typing import Any

from byways.base.errors import BywaysError
from byways.base.logs import tell

_WHERE = "the workload goes where --on, --context and --namespace say"
_IMAGE = "every role runs --server-image, which must have Byways"
_NODES = "choose nodes with --node-selector"
_IGNORED = {
    **dict.fromkeys(("cluster", "project", "project-number", "zone", "location"), _WHERE),
    **dict.fromkeys(("proxy-server-image", "pathways-proxy-server-image"), _IMAGE),
    "pathways-worker-image": _IMAGE,
    **dict.fromkeys(
        ("colocated-python-sidecar-image", "pathways-colocated-python-sidecar-image"),
        "colocated Python runs in the workers' image, with --sidecar-python",
    ),
    "reservation": _NODES,
    "docker-name": "the command's container is always workload-container",
    "scheduler": "set schedulerName with --pod-patch",
    "ttl-seconds-after-finished": "a workload stays until `byways job cancel`",
}
_IGNORED_SWITCHES = {
    **dict.fromkeys(("spot", "on-demand", "flex"), _NODES),
    **dict.fromkeys(("force", "quiet"), "Byways asks no questions here"),
    "skip-validation": "the checks are quick, and always run",
    "use-pathways": "every workload is of that kind",
    "enable-debug-logs": "use --proxy-args=--log-level=debug",
}
_REPLACED = {
    "storage": "--mount CLAIM:/PATH",
    "docker-image-pull-secret": "imagePullSecrets in --pod-patch and --head-pod-patch",
    "restart-on-exit-codes": "--max-restarts, which retries any failure",
    "wait-for-job-completion": "`byways job wait NAME`",
}


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        tell(f"warning: ignoring {flag}: {self.const}")


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        raise BywaysError(f"Byways has no {flag}: use {self.const}")


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    kinds: Sequence[tuple[dict[str, str], type[argparse.Action], int | None]] = (
        (_IGNORED, _Ignore, None),
        (_IGNORED_SWITCHES, _Ignore, 0),
        (_REPLACED, _Refuse, None),
    )
    for table, action, count in kinds:
        for name, why in table.items():
            hidden: dict[str, Any] = dict.fromkeys(("help", "default"), argparse.SUPPRESS)
            parser.add_argument(f"--{name}", action=action, nargs=count, const=why, **hidden)
