"""What a session needs of its client's connection."""

from typing import Protocol

from byways.base.errors import Failure


class Client(Protocol):
    """The gRPC stream on which a client sends requests and receives replies."""

    holding: bool

    def send(self, *messages: bytes) -> None: ...

    def release(self) -> None: ...

    def finish(self, failure: Failure | None = None) -> None: ...


class Nobody:
    """A `Client` that does nothing, for the session that owns the published arrays."""

    holding = False

    def send(self, *messages: bytes) -> None:
        pass

    def release(self) -> None:
        pass

    def finish(self, failure: Failure | None = None) -> None:
        pass
