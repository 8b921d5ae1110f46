"""A cluster of processes on this machine."""

import contextlib
import dataclasses
import inspect
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self

from byways.base import logs
from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.topology import stand_in_notice
from byways.client.environment import client_defaults, client_variables, pointed_at
from byways.launch.local.gpus import share_gpus
from byways.launch.local.supervisor import TEMPLATE, Supervisor
from byways.launch.spec.local import LocalSpec
from byways.observe import remote
from byways.transport.secret import TOKEN_VARIABLE, check_credential, check_exposure
from byways.transport.sockets import listen

_START_SECONDS = 120.0
_START_SECONDS_PER_WORKER = 5.0
_ASK_AGAIN_SECONDS = 0.05

_Fields = ParamSpec("_Fields")


def _with_arguments_of(
    spec: Callable[_Fields, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Fields], None]]:
    """A decorator that gives a method the signature of `spec`, for type checkers and `help`."""

    def decorate(method: Any) -> Any:
        this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        fields = inspect.signature(spec)
        method.__signature__ = fields.replace(parameters=[this, *fields.parameters.values()])
        return method

    return decorate


class Cluster:
    """Starts a proxy, a resource manager and workers, and restarts workers that die.

    >>> with byways.Cluster(slices=2, hosts=2, devices=2):
    ...     import jax
    ...     jax.device_count()
    8

    Inside the block, JAX in this process and in its children uses the cluster. With
    `activate=False` nothing here changes, and `env` has the variables for a client. The other
    arguments are the flags of `byways up`.
    """

    @_with_arguments_of(LocalSpec)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        spec = LocalSpec(*args, **kwargs)
        self.spec: LocalSpec = dataclasses.replace(
            spec,
            log_level=spec.log_level or ("warning" if spec.log_dir is None else "info"),
            log_format=logs.chosen_format(spec.log_format),
        ).located()
        if spec.token is not None:
            check_credential(spec.token, "the token")
        check_exposure(spec.listen, spec.token, spec.allow_anyone, spec.require_tls)
        self._listen, self._token = Address(spec.listen, spec.port), spec.token
        self._running: tuple[Supervisor, Address] | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Starts the cluster, and returns it once every slice is ready."""
        self.begin()
        try:
            self.wait_until_ready()
            if self.spec.activate:
                self._cleanup.enter_context(pointed_at(client_defaults() | self.env))
        except BaseException:
            self.stop()
            raise
        return self

    def begin(self) -> None:
        """Starts the cluster's processes, and returns without waiting for them to be ready.

        Clients may connect at once, and the proxy keeps them waiting until all workers have joined.
        """
        if self._running is not None:
            raise BywaysError("this cluster is already running")
        spec = self.spec
        if notice := stand_in_notice(spec.topology, spec.platform):
            logs.say("", logging.INFO, notice)
        if log_dir := None if spec.log_dir is None else Path(spec.log_dir):
            try:
                log_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise BywaysError(f"cannot use {log_dir} for logs: {error}") from None
        share_gpus(spec, os.environ)  # Raises if there are too few.
        listener = listen(self._listen)
        host, port = Address.of(listener)
        supervisor = Supervisor(
            spec, listener, spec.token, str(spec.log_level), log_dir, spec.log_format, gated=True
        )
        self._running = (
            supervisor,
            Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port),
        )
        self._cleanup.callback(supervisor.stop)

    def wait_until_ready(self, wanted: Callable[[], bool] = lambda: True) -> None:
        """After `begin`, waits until every slice is ready, or until `wanted()` is false.

        Raises if the cluster has failed to start.
        """
        supervisor, workers = self._state()[0], self.spec.workers
        patience = _START_SECONDS + _START_SECONDS_PER_WORKER * workers
        deadline = time.monotonic() + patience
        while wanted() and not supervisor.established:
            with contextlib.suppress(BywaysError):
                status = self.status()  # The proxy answers when all is ready, or after a while.
                ready = all(slice_["state"] == "ready" for slice_ in status["slices"])
                if ready and len(status["workers"]) + len(status["spares"]) == workers:
                    return supervisor.establish()
            if supervisor.ended.wait(_ASK_AGAIN_SECONDS):
                raise BywaysError(supervisor.failure or "the cluster was stopped")
            if time.monotonic() > deadline:
                raise BywaysError(f"the cluster was not ready in {patience:g} s: see its logs")

    def stop(self) -> None:
        self._cleanup.close()
        self._running = None

    @property
    def address(self) -> Address:
        return self._state()[1]

    @property
    def target(self) -> str:
        """The value of `JAX_BACKEND_TARGET`."""
        return f"grpc://{self.address}"

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that make a JAX program use this cluster."""
        return client_variables(self.address) | (
            {TOKEN_VARIABLE: self._token} if self._token else {}
        )

    @property
    def pids(self) -> dict[str, int]:
        """The process ids of the running roles: `proxy`, `rm` and each `worker-SLICE-HOST`."""
        roles = self._state()[0].children.copy().values()
        return {r.name: pid for r in roles if r.name != TEMPLATE and (pid := r.process.pid)}

    def status(self) -> dict[str, Any]:
        """What `byways status --json` prints."""
        return remote.call(self.address, self._token, "/status")

    def wait(self, timeout: float | None = None) -> str | None:
        """Wait for the cluster to end by itself. Returns why it has, or None if it has not."""
        supervisor = self._state()[0]
        supervisor.ended.wait(timeout)
        return supervisor.failure

    def _state(self) -> tuple[Supervisor, Address]:
        if self._running is None:
            raise BywaysError(
                "this cluster is not running: use it in a `with` block, or start() it"
            )
        return self._running
