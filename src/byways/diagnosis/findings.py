"""A finding: the result of one check of `byways doctor` or `byways check`."""

import enum
from dataclasses import dataclass

from byways.base.logs import printable


class Level(enum.StrEnum):
    """How serious a finding is."""

    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    """The result of one check, with advice in `fix` if something is wrong."""

    level: Level
    name: str
    """A stable name, for programs and for looking the finding up in `docs/troubleshooting.md`."""
    text: str
    fix: str | None = None

    def __str__(self) -> str:
        line = f"{self.level:8} {self.name}: {printable(self.text)}"
        return line if self.fix is None else f"{line}\n{'':8} Fix: {printable(self.fix)}"


def ok(name: str, text: str) -> Finding:
    return Finding(Level.OK, name, text)


def warning(name: str, text: str, fix: str) -> Finding:
    return Finding(Level.WARNING, name, text, fix)


def problem(name: str, text: str, fix: str) -> Finding:
    return Finding(Level.PROBLEM, name, text, fix)


def any_problem(findings: list[Finding]) -> bool:
    return any(finding.level is Level.PROBLEM for finding in findings)
