"""Small files in a folder or a bucket. Only buckets need TensorStore."""

import contextlib
import os
import re
import secrets
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from byways.base.errors import Code, Failure, refusal
from byways.base.locations import BUCKET

# TensorStore's own default keeps trying an unreachable bucket for a quarter of an hour.
_RETRIES = {"max_retries": 7, "initial_delay": "0.25s", "max_delay": "16s"}
_DEBUG_NOTES = re.compile(r" \[[a-z_ ]+(?:\[\d+\])?='.*", re.DOTALL)
# Limits on a bucket's concurrent writes. They overlap because even a small request is slow.
_MAX_REQUESTS, _MAX_BYTES = 32, 256 << 20
_FULL = ("No space left", "quota exceeded")


def tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError:
        raise refusal(
            "checkpoints and buckets need TensorStore here: pip install tensorstore",
            Code.FAILED_PRECONDITION,
        ) from None
    return tensorstore


def kvstore_spec(location: str) -> dict[str, Any]:
    if match := BUCKET.fullmatch(location):
        driver = "gcs" if match[1] == "gs" else "s3"
        path = f"{match[3]}/" if match[3] else ""
        spec = {"driver": driver, "bucket": match[2], "path": path}
        return spec | {f"{driver}_request_retries": _RETRIES} | (_s3() if driver == "s3" else {})
    return {"driver": "file", "path": f"{location}/"}


def _s3() -> dict[str, Any]:
    """TensorStore's S3 endpoint and region, from the `AWS_*` environment variables.

    TensorStore ignores those variables, and would send every request to Amazon.
    """
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    settings = {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    return {name: value for name, value in settings.items() if value}


def failure_of(error: Exception, context: str) -> Failure:
    """A storage error as a `Failure`, without TensorStore's source locations.

    A damaged file's `DATA_LOSS` is reworded, so that no client takes it for a lost slice.
    """
    if isinstance(error, TimeoutError):
        return Failure.of(Code.ABORTED, f"{context}: the storage did not answer in time")
    failure = Failure.from_exception(error, context)
    text = _DEBUG_NOTES.sub("", failure.message)
    if any(words in text for words in _FULL):
        return Failure.of(Code.RESOURCE_EXHAUSTED, f"{text}. Make room there")
    return Failure(failure.code, text)


File = tuple[str, *tuple[bytes | memoryview, ...]]
"""A file to write to a store: its key, followed by the buffers that make up its contents."""


class Store(Protocol):
    """Small values by key, in a folder or a bucket. Every write is atomic."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, *parts: bytes | memoryview) -> None: ...

    def write_all(self, files: Iterable[File]) -> None:
        """Write all `files`, in any order. A bucket has several writes under way at once."""

    def sync(self) -> None:
        """Returns once the writes so far would outlive a power cut, if the store is durable."""

    def delete(self, key: str) -> None: ...

    def delete_all(self, keys: Iterable[str]) -> None: ...

    def keys(self) -> list[str]: ...


class Folder:
    """A `Store` in a folder of the file system."""

    def __init__(self, location: str, durable: bool = False, private: bool = False) -> None:
        """Open the folder at `location`, which must exist already if `durable`.

        If `durable`, each file is synced to disk. If `private`, only its owner may read it.
        """
        self._path, self._durable = Path(location), durable
        self._mode = 0o600 if private else 0o666

    def read(self, key: str) -> bytes | None:
        try:
            return (self._path / key).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, key: str, *parts: bytes | memoryview) -> None:
        if not self._durable:
            self._path.mkdir(parents=True, exist_ok=True)
        partial = self._path / f"{key}.{secrets.token_hex(8)}.partial"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(partial, flags, self._mode), "wb") as file:
                file.writelines(parts)
                if self._durable:
                    file.flush()
                    os.fdatasync(file)
                    # The next write then reuses these pages, and evicts none of the user's data.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            partial.replace(self._path / key)
        finally:
            partial.unlink(missing_ok=True)

    def write_all(self, files: Iterable[File]) -> None:
        for file in files:
            self.write(*file)

    def sync(self) -> None:
        if self._durable:
            folder = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def delete(self, key: str) -> None:
        (self._path / key).unlink(missing_ok=True)

    def delete_all(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.delete(key)

    def keys(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self._path)
        return []


class Bucket:
    """A `Store` in a `gs://` or `s3://` bucket, through TensorStore."""

    def __init__(self, location: str, timeout: float) -> None:
        self._store = tensorstore().KvStore.open(kvstore_spec(location)).result(timeout)
        self._timeout = timeout

    def read(self, key: str) -> bytes | None:
        result = self._wait(self._store.read(key))
        return bytes(result.value) if result.state == "value" else None

    def write(self, key: str, *parts: bytes | memoryview) -> None:
        self._wait(self._store.write(key, b"".join(parts)))

    def write_all(self, files: Iterable[File]) -> None:
        self._change((key, b"".join(parts)) for key, *parts in files)

    def sync(self) -> None:
        pass

    def delete(self, key: str) -> None:
        self._wait(self._store.write(key, None))

    def delete_all(self, keys: Iterable[str]) -> None:
        self._change((key, None) for key in keys)

    def keys(self) -> list[str]:
        return [key.decode() for key in self._wait(self._store.list())]

    def _change(self, values: Iterable[tuple[str, bytes | None]]) -> None:
        futures, sizes = deque[Any](), deque[int]()
        try:
            for key, value in values:
                futures.append(self._store.write(key, value))
                sizes.append(len(value or b""))
                while len(futures) >= _MAX_REQUESTS or sum(sizes) >= _MAX_BYTES:
                    sizes.popleft()
                    self._wait(futures.popleft())
            while futures:
                self._wait(futures.popleft())
        finally:
            for future in futures:
                future.cancel()

    def _wait(self, future: Any) -> Any:
        try:
            return future.result(self._timeout)
        finally:
            future.cancel()


def open_store(
    location: str, timeout: float, durable: bool = False, private: bool = False
) -> Store:
    if BUCKET.fullmatch(location):
        return Bucket(location, timeout)
    return Folder(location, durable, private)


def probe(store: Store) -> None:
    """Raises unless the store can be written to."""
    key = f"probe-{secrets.token_hex(8)}"
    store.write(key, b"")
    store.delete(key)
