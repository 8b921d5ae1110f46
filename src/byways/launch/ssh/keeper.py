"""Runs a worker on an SSH machine, for as long as the head keeps writing to standard input.

The first line of input is JSON: the worker's arguments, variables (with the secret) and GPU count.
"""

import json
import os
import select
import sys

from byways.base.children import Child
from byways.base.process import shell_status
from byways.base.silence import Silence
from byways.base.version import __version__
from byways.ifrt.versions import own_jaxlib
from byways.launch.local.gpus import list_gpus
from byways.transport.secret import LINK_VERSION

_SILENCE_SECONDS = 60.0
_LOOK_SECONDS = 0.2


def describe() -> int:
    head = os.environ.get("SSH_CONNECTION", "127.0.0.1").split()[0]
    versions = [__version__, LINK_VERSION, own_jaxlib()]
    print(
        "\n" + json.dumps({"versions": versions, "gpus": len(list_gpus(os.environ)), "head": head})
    )
    return 0


def keep() -> int:
    arguments, variables, gpus = json.loads(sys.stdin.buffer.readline())
    environment = os.environ | variables
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(list_gpus(environment)[:gpus])
    worker, silence = Child("byways", arguments, environment, stdout=sys.stderr), Silence()
    while worker.poll() is None and silence.seconds < _SILENCE_SECONDS:
        if not select.select([0], [], [], _LOOK_SECONDS)[0]:
            silence.tick(_LOOK_SECONDS)
        elif os.read(0, 1 << 10):
            silence.hear()
        else:
            break
    worker.end()
    return shell_status(worker.returncode)


if __name__ == "__main__":
    sys.exit(describe() if sys.argv[1:] == ["describe"] else keep())
