"""Merges a user's patch into a pod, for what no setting covers."""

from pathlib import Path
from typing import Any

import yaml

from byways.base.errors import BywaysError
from byways.launch.spec.file import read_text

_MAX_DEPTH, _MAX_VALUES = 32, 100_000


def _check_size(value: Any, depth: int = 0) -> int:
    """Returns how many values a parsed patch holds, and raises if it is too large or too deep.

    YAML aliases can make a small file expand into a huge structure.
    """
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    count = 1
    for item in items:
        if depth >= _MAX_DEPTH or (count := count + _check_size(item, depth + 1)) > _MAX_VALUES:
            raise BywaysError(f"it nests over {_MAX_DEPTH} deep, or has over {_MAX_VALUES} values")
    return count


def _merged(base: Any, patch: Any) -> Any:
    """Applies a patch. Tables merge by key (null deletes), and lists of tables merge by `name`."""
    if isinstance(base, dict) and isinstance(patch, dict):
        both = base | {key: _merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in both.items() if value is not None}
    if not (isinstance(base, list) and isinstance(patch, list)):
        return patch
    if not all(isinstance(item, dict) for item in (*base, *patch)):
        return patch
    named = {item["name"]: item for item in patch if "name" in item}
    kept = [_merged(item, named.get(item.get("name"), {})) for item in base]
    names = {item["name"] for item in base if "name" in item}
    return kept + [item for item in patch if item.get("name") not in names]


def patched(pod: dict[str, Any], path: str | None) -> dict[str, Any]:
    if path is None:
        return pod
    try:
        patch = yaml.safe_load(read_text(Path(path))) or {}
        _check_size(patch)
        if not (isinstance(patch, dict) and patch.keys() <= {"metadata", "spec"}):
            raise BywaysError("it must be part of a pod, with only the keys metadata and spec")
        pod = dict(_merged(pod, patch))
        for container in pod["spec"]["containers"]:
            if "image" not in container:
                own = pod["spec"]["containers"][0]["name"]
                raise BywaysError(f"it adds a container with no image. Ours is named {own}")
    except (BywaysError, yaml.YAMLError, RecursionError, TypeError, KeyError) as error:
        raise BywaysError(f"{path}: {' '.join(str(error).split())}") from None
    if pod["spec"].get("hostNetwork"):  # Otherwise the pod could not find the head by name.
        pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    return pod
