"""The exchange that lets the client's Python partition custom calls while the head compiles.

The plugin renames each such call to `TARGET`, and gives it a `Site` as its configuration. If a site
has no answer for the shardings that XLA chose, the compilation fails with `Question`s in its error.
The plugin adds the answers and compiles again. So a finished program is self-contained: it can be
cached, and any worker can compile it.
"""

import re
from collections.abc import Collection

import msgspec

from byways.base.errors import Code, Failure

TARGET = "BywaysPartitioning"
_OPENING = "this program's partitioning needs answers from the Byways plugin: "
_QUESTIONS = re.compile(_OPENING + "([0-9a-f]+)")


class Operand(msgspec.Struct, frozen=True, array_like=True):
    shape: str
    """The operand's shape, in XLA's text form."""
    sharding: bytes
    """An encoded `OpSharding`."""


class Question(msgspec.Struct, frozen=True, array_like=True):
    """Asks the client how to partition one custom call, given the shardings that XLA chose."""

    site: int
    arguments: tuple[Operand, ...]
    result: Operand


class Answer(msgspec.Struct, frozen=True, array_like=True):
    """The client's partitioning of one custom call, in reply to a `Question`."""

    module: bytes
    """The module that each device runs in place of the custom call."""
    argument_shardings: tuple[bytes, ...]
    result_sharding: bytes


class Site(msgspec.Struct, frozen=True, array_like=True):
    """One `custom_partitioning` call in a program, with the client's answers so far on how to
    partition it."""

    number: int
    among: int
    """The number of custom-partitioned calls in the whole program."""
    answers: list[tuple[Question, Answer]]


def asking(questions: Collection[Question]) -> Failure:
    return Failure.of(Code.FAILED_PRECONDITION, _OPENING + msgspec.msgpack.encode(questions).hex())


def questions_in(message: str) -> list[Question]:
    match = _QUESTIONS.search(message)
    return msgspec.msgpack.decode(bytes.fromhex(match[1]), type=list[Question]) if match else []
