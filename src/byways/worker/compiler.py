"""The proxy's compiler process, which needs no devices and so also compiles for absent slices.

Run as `python -m byways.worker.compiler FD`. A crash in XLA costs only the compilations in hand.
"""

import contextlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec

from byways import process
from byways.errors import Failure
from byways.link import programs
from byways.link.blocking import Link
from byways.link.frames import encode
from byways.worker.platforms import Platform, load_platform

_THREADS = 8


def _compile(platform: Platform, link: Link, job: int, payload: bytes) -> None:
    try:
        binary, description = platform.compile(
            msgspec.msgpack.decode(payload, type=programs.Source)
        )
        link.send(programs.Compiled(job, description), payload=encode(binary))
    except Exception as error:
        link.send(programs.CompileFailed(job, Failure.from_exception(error, "compilation failed")))


def main() -> None:
    process.end_with_parent()
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    platform = load_platform(devices=1)
    pool = ThreadPoolExecutor(_THREADS, "compile")
    with contextlib.suppress(OSError):
        while True:
            (request,) = link.receive(programs.decode_to_compiler)
            pool.submit(_compile, platform, link, request.job, link.read(link.payload_size))
    os._exit(0)  # The proxy is gone, and XLA cannot be interrupted.


if __name__ == "__main__":
    main()
