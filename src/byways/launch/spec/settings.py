"""Declares settings. A setting is one field of a dataclass, made with `setting`.

A setting's flag, help, check, key in files and argument to the roles all follow from that field.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from byways.base.errors import BywaysError
from byways.base.topology import check_count

LOCAL, SSH, SLURM, KUBERNETES = ENGINES = ("local", "ssh", "slurm", "kubernetes")
MANAGER, PROXY, WORKER = ROLES = ("resource-manager", "proxy", "worker")
MIN_TIMEOUT, MAX_TIMEOUT = 2.0, 86_400


class Kind(enum.Enum):
    """The type of a setting's value. Each member's text describes that type in error messages."""

    TEXT = "one line of text"
    PATH = "a path"
    LOCATION = "a folder or a bucket"
    NUMBER = "a whole number"
    TIMEOUT = "a number of seconds"
    SWITCH = "true or false"
    WORDS = "a list, or words as a shell would split them"
    ITEMS = "a list, or items as a shell would split them"
    """A list in which each use of the flag adds one item, even if its value contains spaces."""
    PAIRS = "a table, or a list of KEY=VALUE"
    COMMAND = "a shell command, or a list of arguments"


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting: its flag, help text, default and checks."""

    kind: Kind
    metavar: str
    about: str
    default: Any = None
    roles: tuple[str, ...] = ()
    """The processes (proxy, resource manager or worker) to which launchers pass this flag."""
    engines: tuple[str, ...] = ENGINES
    """The engines on which the setting has an effect."""
    aliases: str = ""
    """Other names for the flag, from Google's xpk and gcluster tools, separated by spaces."""
    limits: tuple[int, int] | None = None
    choices: tuple[str, ...] | None = None
    parse: Callable[[Any], object] | None = None
    """Returns the normalized value, or raises `BywaysError`."""
    locate: Callable[[Any], object] | None = None
    """Like `parse`, for a value such as a path, which only the machine that uses it can check."""
    internal: bool = False
    """Whether launchers set the value themselves, so that users' commands have no such flag."""
    flag: str = ""
    """The command-line flag. By default, the field's name with hyphens."""

    def __post_init__(self) -> None:
        if self.roles and self.kind in (Kind.WORDS, Kind.PAIRS, Kind.COMMAND):
            raise TypeError(f"only workloads take {self.kind}: a role takes a list as ITEMS")

    def checked(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        if self.limits:
            check_count(self.flag, value, *self.limits)
        if self.choices and value not in self.choices:
            raise BywaysError(f"{self.flag} must be one of {', '.join(self.choices)}: {value!r}")
        if self.kind is Kind.TIMEOUT and not (
            math.isfinite(value) and MIN_TIMEOUT <= value <= MAX_TIMEOUT
        ):
            raise BywaysError(
                f"{self.flag} must be from {MIN_TIMEOUT:g} to {MAX_TIMEOUT} seconds, not {value:g}"
            )
        return self.parse(value) if self.parse else value

    def words(self, value: Any) -> list[str]:
        """The command-line arguments that set this setting to `value`."""
        if value is None:
            return []
        if self.kind is Kind.SWITCH:
            return [self.flag if value else f"--no-{self.flag[2:]}"]
        return [f"{self.flag}={item}" for item in (value if self.kind is Kind.ITEMS else [value])]


def setting(kind: Kind, metavar: str, about: str, **more: Any) -> Any:
    """Declares a dataclass field that is a setting. `more` has the other fields of `Setting`."""
    if kind is Kind.SWITCH:
        more.setdefault("default", False)
    metadata = {"setting": (declared := Setting(kind, metavar, about, **more))}
    if empty := {Kind.WORDS: list, Kind.PAIRS: dict}.get(kind):
        return dataclasses.field(default_factory=empty, metadata=metadata)
    return dataclasses.field(default=declared.default, metadata=metadata)


def settings_of(spec: Any) -> dict[str, Setting]:
    """The settings of a dataclass, or of one of its instances, by field name."""
    return _settings_of(spec if isinstance(spec, type) else type(spec))


@functools.cache
def _settings_of(kind: Any) -> dict[str, Setting]:
    found = {}
    for field in dataclasses.fields(kind):
        if declared := field.metadata.get("setting"):
            flag = declared.flag or "--" + field.name.replace("_", "-")
            found[field.name] = dataclasses.replace(declared, flag=flag)
    return found
