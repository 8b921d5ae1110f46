"""Reads a hostfile: one `[user@]host` a line, perhaps with `devices=N` and `slice=N`."""

import re
from pathlib import Path

import msgspec

from byways.base.errors import BywaysError
from byways.base.topology import MAX_DEVICES, MAX_SLICES, check_count
from byways.launch.local.size import Machine
from byways.launch.spec.file import read_text

_HOST = re.compile(r"([\w.][\w.\\$-]*@)?[\w:][\w.:%-]*", re.ASCII)
_KEYS = {"devices": "devices", "slots": "devices", "slice": "slice"}
_UNUSED = ("max_slots", "max-slots")


def _read_line(line: str) -> tuple[Machine, int | None]:
    host, *words = re.sub(r"\s*=\s*", "=", line).split()
    if not _HOST.fullmatch(host) or re.fullmatch(r"[^:]+:[0-9]+", host):
        raise BywaysError(
            f"{host[:80]!r} is not [user@]host. A port belongs in ~/.ssh/config, and a number of "
            "devices after a space, as devices=N"
        )
    given: dict[str, int] = {}
    for key, _, value in (word.lower().partition("=") for word in words):
        if key in _UNUSED:
            continue
        if key not in _KEYS or not (value.isascii() and value.isdigit() and len(value) < 9):
            raise BywaysError(f"after the host, write devices=N or slice=N, not {key[:40]!r}")
        if given.setdefault(_KEYS[key], int(value)) != int(value):
            raise BywaysError(f"it gives two numbers for {_KEYS[key]}: keep one")
    check_count("devices", given.get("devices", 1), 1, MAX_DEVICES)
    check_count("slice", given.get("slice", 0), 0, MAX_SLICES - 1)
    return Machine(host, given.get("devices", 0)), given.get("slice")


def read_hostfile(path: Path, slices: int = 1, devices: int | None = None) -> list[list[Machine]]:
    """Reads the hostfile at `path`, and returns a list of machines for each slice.

    If no line has `slice=N`, the machines are divided evenly into `slices` slices. `devices` is the
    default for lines without `devices=N`.
    """
    entries: dict[str, tuple[Machine, int | None]] = {}
    try:
        for number, line in enumerate(read_text(path).split("\n"), 1):
            try:
                if text := line.partition("#")[0].strip():
                    machine, index = _read_line(text)
                    if machine.host in entries:
                        raise BywaysError(
                            f"{machine.host} is listed twice: give it devices=N instead"
                        )
                    machine = msgspec.structs.replace(
                        machine, devices=machine.devices or devices or 0
                    )
                    entries[machine.host] = machine, index
            except BywaysError as error:
                raise BywaysError(f"line {number}: {error}") from None
        if not entries:
            raise BywaysError("it names no machine: write one [user@]host on each line")
        return _group(list(entries.values()), slices)
    except BywaysError as error:
        raise BywaysError(f"{path}: {error}") from None


def _group(entries: list[tuple[Machine, int | None]], slices: int) -> list[list[Machine]]:
    if all(index is None for _, index in entries):
        if len(entries) % slices:
            raise BywaysError(
                f"its {len(entries)} machines do not divide into {slices} slices: give each slice=N"
            )
        entries = [
            (machine, at * slices // len(entries)) for at, (machine, _) in enumerate(entries)
        ]
    groups: dict[int, list[Machine]] = {}
    for machine, index in entries:
        groups.setdefault(index or 0, []).append(machine)
    if slices not in (1, len(groups)):
        raise BywaysError(f"it has {len(groups)} slices, and the flags ask for {slices}")
    return [groups[index] for index in sorted(groups)]
