"""Combines layers of settings into one workload: saved defaults, a spec file, and flags."""

import contextlib
import difflib
import json
import os
import re
import reprlib
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from byways.base.errors import BywaysError
from byways.base.files import write_atomically
from byways.launch.spec.settings import ENGINES, Kind
from byways.launch.spec.workload import SETTINGS, Workload
from byways.protocol.hardware import read_platform

Layer = dict[str, Any]

CONFIG_FORMAT = 1
# Linux allows 128 KiB for one argument or variable.
MAX_TEXT_BYTES = 120_000
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}
_SPELLINGS = {
    spelling.replace("-", "_"): name
    for name, setting in SETTINGS.items()
    for spelling in (name, setting.flag[2:], *setting.aliases.split())
}
# Pairs of alternatives. A layer that sets one side drops what lower layers set for the other.
_ALTERNATIVES = [
    ({"hosts", "devices"}, {"topology", "compute_type"}),
    ({"command"}, {"headless"}),
    ({"image"}, {"base_image", "build_context"}),
]


def setting_named(key: str) -> str:
    """The field that `key` names, in any spelling: `num-slices`, `numSlices`, `Num Slices`."""
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.strip().lstrip("-")).lower()
    if plain not in _SPELLINGS:
        close = difflib.get_close_matches(plain[:80], _SPELLINGS, 1)
        hint = f"did you mean {close[0]}?" if close else "see `byways job submit --help`"
        raise BywaysError(f"there is no setting {reprlib.repr(key)}: {hint}")
    return _SPELLINGS[plain]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError
    text = str(value)
    with contextlib.suppress(UnicodeError):  # In an ASCII locale, arguments come escaped.
        text = text.encode(errors="surrogateescape").decode()
    if "\0" in text or re.search("[\ud800-\udfff]", text):
        raise BywaysError("it holds a NUL or bytes that are not UTF-8: remove them")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise BywaysError(f"it is over {MAX_TEXT_BYTES} bytes: put the text in a file")
    return text


def _line(value: object) -> str:
    text = _text(value).strip()
    if not text or not text.isprintable():
        raise ValueError
    return text


def _pairs(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        return {_line(key): _text("" if item is None else item) for key, item in value.items()}
    items = [_text(item).split("=", 1) for item in (value if isinstance(value, list) else [value])]
    return {_line(key): item for key, item in items}


def _convert(kind: Kind, value: object, base: Path) -> object:
    match kind:
        case Kind.TEXT:
            return _line(value)
        case Kind.PATH:
            return os.path.normpath(base / os.path.expanduser(_line(value)))
        case Kind.LOCATION:
            text = _line(value)
            is_whole = text.startswith("/") or "://" in text
            return text if is_whole else _convert(Kind.PATH, text, base)
        case Kind.NUMBER:
            return int(re.sub(r"\.0*$", "", _line(value)))
        case Kind.TIMEOUT:
            return float(_line(value).removesuffix("s"))
        case Kind.SWITCH:
            return _SWITCHES[_line(value).lower()]
        case Kind.PAIRS:
            return _pairs(value)
    if isinstance(value, list):
        return [_text(item) for item in value]
    return _text(value) if kind is Kind.COMMAND else shlex.split(_text(value))


def make_layer(items: Iterable[tuple[str, object]], base: Path = Path()) -> Layer:
    """Converts (key, value) pairs from one source, such as a file, to a dict of typed settings.

    Relative paths are resolved against `base`.
    """
    layer: Layer = {}
    for key, value in items:
        name = setting_named(key)
        if name == "platform" and "/" in str(value):  # gcluster's flag for linux/amd64.
            name = "image_platform"
        if name == "termination_grace" and isinstance(value, str):  # gcluster writes 30s.
            value = value.removesuffix("s")
        if name in layer and value is not None:
            raise BywaysError(f"{name} is given twice: keep one")
        if value is None:
            continue
        kind = SETTINGS[name].kind
        try:
            layer[name] = _convert(kind, value, base.absolute())
        except (ValueError, KeyError):
            raise BywaysError(f"{key} must be {kind.value}, not {reprlib.repr(value)}") from None
        except BywaysError as error:
            raise BywaysError(f"{key}: {error}") from None
    if "platform" in layer:
        layer["platform"] = read_platform(layer["platform"])
    for name, choices in (("on", ENGINES), ("render", ("auto", "jobset", "jobs"))):
        if name in layer:
            layer[name] = layer[name].lower().replace("k8s", "kubernetes")
            if layer[name] not in choices:
                raise BywaysError(f"{name} must be one of {', '.join(choices)}: {layer[name]!r}")
    return layer


def combine(*layers: Layer) -> Workload:
    """Merges layers into a workload. Later layers win, and tables such as `env` merge by key."""
    merged: Layer = {}
    for layer in layers:
        given = {name for name, value in layer.items() if value}
        for pair in _ALTERNATIVES:
            for one, other in (pair, pair[::-1]):
                if given & one:
                    merged = {name: value for name, value in merged.items() if name not in other}
        if given & {"topology", "compute_type"}:
            # A lower layer's shape is kept only when a TPU family and a bare grid (2x4) pair up.
            rest = layer.get("topology") or merged.get("topology", "")
            is_bare_grid = rest[:1].isdigit() and ":" not in rest and "-" not in rest
            if not is_bare_grid:
                merged.pop("topology", None)
                merged.pop("compute_type", None)
        for name, value in layer.items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return Workload(**merged)


def config_path() -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return home / "byways" / "config.json"


def load_defaults() -> Layer:
    path = config_path()
    try:
        with contextlib.suppress(FileNotFoundError):
            match json.loads(path.read_bytes()):
                case {"format": version, "defaults": dict(defaults)} if version == CONFIG_FORMAT:
                    return make_layer(defaults.items())
            raise BywaysError(f"it is not in format {CONFIG_FORMAT}, which this release reads")
    except (OSError, ValueError, RecursionError, BywaysError) as error:
        raise BywaysError(f"cannot use {path}: {error}. Mend or delete the file") from None
    return {}


def save_defaults(defaults: Layer) -> None:
    content = {"format": CONFIG_FORMAT, "defaults": dict(sorted(defaults.items()))}
    config_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(config_path(), json.dumps(content, indent=2) + "\n")
