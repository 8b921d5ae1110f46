"""Errors for operators (`BywaysError`) and for JAX programs (`Failure`)."""

import enum
import re

import msgspec


class BywaysError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


class LinkError(ConnectionError):
    """The other end of a link is gone, or is not a process of this cluster."""


class Code(enum.IntEnum):
    """gRPC's status codes, which XLA shares."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


# Elastic clients take an error that names one of these codes for a lost slice, and retry for ever.
# So ordinary errors get the code on the right instead.
_SLICE_DOWN = {
    Code.DATA_LOSS: Code.UNKNOWN,
    Code.INTERNAL: Code.UNKNOWN,
    Code.NOT_FOUND: Code.FAILED_PRECONDITION,
    Code.DEADLINE_EXCEEDED: Code.ABORTED,
}
_SLICE_DOWN_WORDS = re.compile("|".join(code.name for code in _SLICE_DOWN))
_STATUS_PREFIX = re.compile(f"({'|'.join(code.name for code in Code if code)}): ")
_MAX_MESSAGE = 16_000


def abridge(text: str, limit: int) -> str:
    """Shorten `text` by dropping its middle, since a traceback's cause comes last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _reword(text: str) -> str:
    return _SLICE_DOWN_WORDS.sub(lambda word: word[0].lower(), abridge(text, _MAX_MESSAGE))


class Failure(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An error as a value: it takes the place of a result and flows to what depends on it."""

    code: int
    message: str

    @classmethod
    def of(cls, code: Code, message: str) -> "Failure":
        """Make a failure that does not mean a lost slice.

        Elastic clients take certain status codes, such as INTERNAL, for a lost slice and retry for
        ever. So such a `code` is replaced, and its name is put in lower case in `message`.
        """
        return cls(int(_SLICE_DOWN.get(code, code)), _reword(message))

    @classmethod
    def data_loss(cls, message: str) -> "Failure":
        return cls(int(Code.DATA_LOSS), f"{_reword(message)} [PlacementDataLoss]")

    def met_by(self, program: str | None) -> "Failure":
        """If this failure is a slice's loss, return it with the name of the `program` it stopped.

        Any other failure, or one that names a program already, is returned unchanged.
        """
        if program and self.code == Code.DATA_LOSS and self.message.startswith("slice "):
            return Failure(self.code, f"{program} lost its result: {self.message}")
        return self

    @classmethod
    def from_exception(cls, error: BaseException, context: str) -> "Failure":
        """Convert an exception, keeping the status code that XLA puts at the start of a message."""
        if isinstance(error, FailureError):
            return error.failure
        text = str(error)
        if isinstance(error, MemoryError):
            return cls.of(Code.RESOURCE_EXHAUSTED, f"{context}: out of memory. {text}")
        if prefix := _STATUS_PREFIX.match(text):
            return cls.of(Code[prefix[1]], f"{context}: {text[prefix.end() :]}")
        return cls.of(Code.UNKNOWN, f"{context}: {type(error).__name__}: {text}")


class FailureError(Exception):
    """Carries a `Failure` up the stack."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def refusal(message: str, code: Code = Code.INVALID_ARGUMENT) -> FailureError:
    return FailureError(Failure.of(code, message))
