"""A compiler process of the proxy, which needs no devices and so also compiles for absent slices.

Run as `python -m byways.compiler.server SETTINGS`, with the proxy's socket as its input. A crash in
XLA costs only the compilations under way. This process also reads and writes the cache under
`--scratch`, so that the proxy never waits for storage.
"""

import contextlib
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import msgspec

from byways.base import process
from byways.base.errors import BywaysError
from byways.base.stores import failure_of
from byways.compiler.cache import Build, Entry, ProgramCache
from byways.platforms import load_builder
from byways.platforms.preload import hash_files, loaded_files, preload
from byways.platforms.remedies import explain
from byways.protocol import programs
from byways.protocol.hardware import CPU
from byways.protocol.messages import encode
from byways.protocol.programs import Binary, Description, Origin, Settings, Source
from byways.transport.blocking import Link

_NAME = re.compile(rb"(?:jit|pmap)_[\w.]{1,200}(?=\0)")  # The first match is the module's own name.
_LOAD_FAILED = (
    "cannot load the executable, which must have been compiled for this platform and kind of "
    "processor, by the jaxlib that the cluster has"
)


class Compiler:
    """Compiles programs for one platform, through the cache in the scratch location if any."""

    def __init__(self, settings: Settings) -> None:
        self._platform = load_builder(settings.platform)
        from byways.platforms.xla import (
            purity,
            sources,
        )  # These import jax, so must follow `load_builder`.

        self._flags, self._key = sources.Flags(bool(settings.xla_flags)), sources.cache_key
        self._tag_callbacks, self.mark_impurity = purity.tag_callbacks, purity.mark_impurity
        self._cache: ProgramCache | None = None
        self._settings = settings
        self._resume_key, self._surroundings = sources.resume_key, ""
        before = loaded_files() if settings.resumable and settings.preload else set()
        preload(settings.preload)
        if settings.resumable:
            on_cpu = f"{version('jaxlib')} {sources.machine()}"
            devices = on_cpu if settings.platform == CPU else self._platform.target
            kernels = hash_files(loaded_files() - before) if settings.preload else ""
            self._surroundings = f"{devices} {kernels}"

    def key_for_resuming(self, source: Source) -> bytes:
        if not self._settings.resumable:
            return b""
        flagged = source if source.compiled else self._flags.apply(source)
        return self._resume_key(flagged, self._surroundings)

    def check_scratch(self) -> str | None:
        if (scratch := self._settings.scratch) is not None:
            try:
                self._cache = self._cache or ProgramCache(scratch, self._settings.cache_bytes)
                self._cache.check()
            except Exception as error:
                cause = failure_of(error, "writing failed").message
                return f"cannot use --scratch {scratch}: {cause}"
        return None

    def compile(self, source: Source) -> tuple[Binary, Description, Origin]:
        platform, cache = self._platform, self._cache
        if source.compiled:
            # Workers load the client's own bytes, so the answer need not carry a second copy.
            return Binary(source, b"", ""), platform.compile(source)[1], Origin.CLIENT
        source = self._tag_callbacks(self._flags.apply(source))
        if cache is None and self._settings.platform == CPU:
            return *platform.compile(source), Origin.COMPILED
        key = self._key(source, " ".join([platform.target, *self._settings.preload]))
        if cache is not None and (entry := cache.get(key, Entry)):
            binary = Binary(source, entry.executable, platform.target, key)
            return binary, entry.description, Origin.SCRATCH
        binary, description = platform.compile(source)
        if cache is not None:  # Store first: the cluster may end once its client has the answer.
            cache.put(Entry(key, description, binary.executable))
        return msgspec.structs.replace(binary, key=key), description, Origin.COMPILED

    def use_build(self, key: str, executable: bytes) -> bytes:
        if self._cache is None:
            return b""
        if executable:
            self._cache.put(Build(1, key, executable))
        elif build := self._cache.get(key, Build):
            return build.executable
        return b""


def _answer(compiler: Compiler, link: Link, job: int, payload: bytes) -> None:
    context = "compilation failed"
    try:
        source = msgspec.msgpack.decode(payload, type=Source)
        if source.compiled:
            context = _LOAD_FAILED
        elif name := _NAME.search(source.module):
            context = f"compilation failed for {name[0].decode()}"
        binary, description, origin = compiler.compile(source)
        description = compiler.mark_impurity(description)
        key = compiler.key_for_resuming(source)
        link.send(programs.Compiled(job, description, origin, key), payload=encode(binary))
    except Exception as error:
        link.send(programs.CompileFailed(job, explain(error, context, running=False)))


def _use_build(compiler: Compiler, link: Link, request: programs.UseBuild, payload: bytes) -> None:
    link.send(programs.BuildUsed(request.job), payload=compiler.use_build(request.key, payload))


def main() -> None:
    process.become_role("compiler", "warning")
    process.keep_freed_memory()
    link = Link(socket.socket(fileno=0))
    try:
        compiler = Compiler(msgspec.json.decode(sys.argv[1], type=Settings))
    except BywaysError as error:
        return link.send(programs.Ready(str(error)))
    pool = ThreadPoolExecutor(programs.MAX_JOBS + 1, "compile")  # A check never waits for a job.
    storing = ThreadPoolExecutor(programs.MAX_JOBS, "builds")
    with contextlib.suppress(OSError):
        link.send(programs.Ready(compiler.check_scratch()))
        while True:
            (request,) = link.receive(programs.decode_to_compiler)
            if isinstance(request, programs.Check):
                pool.submit(lambda: link.send(programs.Checked(compiler.check_scratch())))
            elif isinstance(request, programs.UseBuild):
                storing.submit(_use_build, compiler, link, request, link.read(link.payload_size))
            else:
                pool.submit(_answer, compiler, link, request.job, link.read(link.payload_size))
    os._exit(0)  # The proxy is gone, and XLA cannot be interrupted.


if __name__ == "__main__":
    main()
