"""Adds a user's folder to a base image with crane, which needs no Docker daemon."""

import hashlib
import os
import re
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from byways.base.errors import BywaysError
from byways.base.files import text_of
from byways.base.logs import tell
from byways.launch.engine import require, run_tool
from byways.launch.spec.workload import Workload

WORKDIR = "app"
MAX_CONTEXT_BYTES = 8 << 30
_PUSH_SECONDS = 3600.0
_ALWAYS_IGNORED = ["**/.git", "**/__pycache__", "**/.venv"]
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Ignored:
    """The rules of `.dockerignore`: paths start at the top, and the last match wins."""

    def __init__(self, lines: list[str]) -> None:
        self._rules = []
        for line in map(str.strip, [*_ALWAYS_IGNORED, *lines]):
            if line and not line.startswith("#"):
                pattern = os.path.normpath(line.removeprefix("!").strip()).lstrip("/")
                pieces = re.findall(r"\*\*/?|\[[^]]+\]|\\.|.", pattern)
                text = "".join(
                    _WILDCARDS.get(p) or (p if p[0] == "[" and p[1:] else re.escape(p[-1]))
                    for p in pieces
                )
                try:
                    self._rules.append((re.compile(f"{text}(/.*)?", re.S), line[0] != "!"))
                except re.error:
                    raise BywaysError(f".dockerignore: {line!r} is not a pattern") from None
        self.has_exceptions = not all(ignore for _, ignore in self._rules)

    def __contains__(self, path: str) -> bool:
        return next((ignore for rule, ignore in self._rules[::-1] if rule.fullmatch(path)), False)


def _walk(folder: Path, prefix: str, ignored: Ignored) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if name not in ignored:
            yield path, name
        if (
            path.is_dir()
            and not path.is_symlink()
            and (name not in ignored or ignored.has_exceptions)
        ):
            yield from _walk(path, f"{name}/", ignored)


def write_layer(context: Path, target: Path) -> None:
    """Writes `context` as a reproducible tar file. Symlinks are stored, never followed."""
    rules = context / ".dockerignore"
    lines = text_of(rules.read_bytes(), "replace").splitlines() if rules.exists() else []
    total = 0
    with tarfile.open(target, "w") as layer:
        for path, name in [(context.resolve(), ""), *_walk(context, "", Ignored(lines))]:
            found, entry = path.lstat(), tarfile.TarInfo(f"{WORKDIR}/{name}".rstrip("/"))
            entry.mode = 0o755 if found.st_mode & stat.S_IXUSR else 0o644
            if stat.S_ISREG(found.st_mode) and path != target:
                entry.size, total = found.st_size, total + found.st_size
                if total > MAX_CONTEXT_BYTES:
                    raise BywaysError(
                        f"{context} holds over {MAX_CONTEXT_BYTES >> 30} GiB: list data and "
                        "checkpoints in its .dockerignore"
                    )
                with path.open("rb") as file:
                    layer.addfile(entry, file)
            elif stat.S_ISLNK(found.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
                layer.addfile(entry)
            elif stat.S_ISDIR(found.st_mode):
                entry.type = tarfile.DIRTYPE
                layer.addfile(entry)


def check_image(workload: Workload) -> None:
    builds = workload.base_image or workload.build_context
    if workload.image and builds:
        raise BywaysError("give --image, or --base-image with --build-context, not both")
    if not builds:
        if not (workload.image or (workload.headless and workload.server_image)):
            raise BywaysError(
                "name an image that has Byways with --image: the Dockerfile makes one"
            )
    elif not (workload.base_image and workload.build_context):
        raise BywaysError("--base-image and --build-context go together: give both")
    elif not workload.image_repo:
        raise BywaysError("say where to push the image, with --image-repo REGISTRY/NAME")
    elif not Path(workload.build_context).is_dir():
        raise BywaysError(f"--build-context {workload.build_context} is not a folder")


def prepare_image(workload: Workload, push: bool) -> str:
    """Returns the name of the container image to run, which may be a base image plus a folder.

    Such an image is built and uploaded only with `push`. Its tag is a hash of its content, so a
    node never runs a stale cached copy.
    """
    if not (workload.base_image and workload.build_context):
        return str(workload.image or workload.server_image)
    require(
        "crane", "install it (conda-forge has it), or build the image yourself and give --image"
    )
    crane = ["crane", f"--platform={workload.image_platform}"]
    base = run_tool([*crane, "digest", "--full-ref", "--", workload.base_image]).strip()
    with tempfile.TemporaryDirectory(prefix="byways-layer-") as folder:
        layer = Path(folder, "layer.tar")
        try:
            write_layer(Path(workload.build_context), layer)
        except OSError as error:
            raise BywaysError(f"cannot pack {workload.build_context}: {error}") from None
        with layer.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(base.encode())).hexdigest()
        image = f"{workload.image_repo}:{digest[:20]}"
        if push:
            tell(f"pushing {image}")
            changes = [f"--append={layer}", f"--workdir=/{WORKDIR}", f"--tag={image}"]
            run_tool([*crane, "mutate", *changes, "--", base], timeout=_PUSH_SECONDS)
    return image
