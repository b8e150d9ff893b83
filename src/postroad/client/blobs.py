"""Blobs: large bodies, kept on S3 or any file system that fsspec knows. Every call here blocks.

Each blob has a folder, `postroad-1/<queue or event>/<name>/<stored at>-<keep until>-<id>/`. In it
are the file `body`, and an empty file `<handled at>-<queue>` for each queue that has handled it.
An empty file `released-<at>-<queue>` says that an operator deleted the message from that queue.

A result, a signal or a workflow's arguments may be a blob too. Its folder is below `record/<app>/`.
That folder holds only `body`, and a file `record` with the name of the record that owns the blob.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from postroad.core.blob_refs import OWNED, Reference, decode_fields, digest, read_reference
from postroad.core.envelope import Outgoing, new_id
from postroad.core.errors import ConfigError, InvalidMessage, Unavailable
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.text import brief, summarise

OFFLOAD_OVER = 256 * 2**10
"""A body of more bytes than this is stored as a blob, if the app has a blobs URL."""
MAX_BLOB_BYTES = 2**30

_FOLDER = "postroad-1"
_RELEASED = "released-"
_MAX_NAME_BYTES = 2_000
_ADDRESS = re.compile(r"(queue|event|record)/([\w-]+(?:\.[\w-]+)*)/([0-9]+)-([0-9]+)-[0-9a-f]{32}")


@dataclass
class Blob:
    """One stored blob, as described by the names of its folder and files."""

    address: str
    is_event: bool
    destination: str
    stored_at: float
    keep_until: float
    handled_at: dict[str, float] = field(default_factory=dict)
    released_at: dict[str, float] = field(default_factory=dict)

    def is_for(self, queue: QueueSpec) -> bool:
        """Whether the blob's message goes to this queue."""
        if self.is_event:
            return any(event.name == self.destination for event in queue.events)
        return queue.name == self.destination


class Blobs:
    """Stores, fetches, lists and deletes the blobs under one root URL."""

    def __init__(self, url: str) -> None:
        self._url = url

    def check(self) -> None:
        """Raise if the URL cannot be used."""
        _ = self._root

    def offload(self, message: Outgoing) -> None:
        """Store the message's body durably, and put a reference in its place."""
        destination, body, now = message.destination, message.envelope.body, time.time()
        kind, keep = (
            ("event", destination.retention) if isinstance(destination, EventSpec) else ("queue", 0)
        )
        address = f"{kind}/{destination.name}/{now:.0f}-{now + keep:.0f}-{new_id()}"
        self.check()
        try:
            self._write(f"{address}/body", body)
        except Exception as error:
            raise Unavailable(f"A large body could not be stored: {summarise(error)}") from error
        fields = {name: digest(value) for name, value in decode_fields(body).items()}
        reference = Reference(address, hashlib.sha256(body).hexdigest(), len(body), fields)
        message.envelope.body = msgspec.json.encode(reference)

    def store_for_record(self, app: str, record: str, body: bytes) -> bytes:
        """Store a value for as long as this record refers to it, and return the reference."""
        address = f"{OWNED}{app}/{time.time():.0f}-0-{new_id()}"
        self.check()
        try:
            self._write(f"{address}/record", record.encode())
            self._write(f"{address}/body", body)
        except Exception as error:
            raise Unavailable(f"A large value could not be stored: {summarise(error)}") from error
        return msgspec.json.encode(
            Reference(address, hashlib.sha256(body).hexdigest(), len(body), {})
        )

    def fetch(self, reference_body: bytes) -> bytes:
        """The real body of a message whose body is a reference."""
        reference = read_reference(reference_body)
        files, root = self._root
        with files.open(f"{root}/{_checked(reference.address)}/body", "rb") as file:
            body: bytes = file.read(MAX_BLOB_BYTES)
        if hashlib.sha256(body).hexdigest() != reference.sha256:
            raise InvalidMessage(f"The blob {reference.address} does not match its SHA-256.")
        return body

    def mark_handled(self, reference_body: bytes, queue: str) -> None:
        """Record that this queue no longer needs the blob."""
        self._mark(read_reference(reference_body).address, f"{time.time():.0f}-{queue}")

    def mark_released(self, address: str, queue: str) -> None:
        """Record that the blob's message was deleted from this queue without being handled."""
        self._mark(address, f"{_RELEASED}{time.time():.0f}-{queue}")

    def forget_handled(self, reference_body: bytes, queue: str) -> None:
        """Undo `mark_handled`, because the queue is about to get this message again."""
        with suppress(InvalidMessage):
            self.unmark(read_reference(reference_body).address, queue)

    def unmark(self, address: str, queue: str) -> None:
        """Delete every record that this queue has handled or released the blob."""
        files, root = self._root
        with suppress(FileNotFoundError):
            for path in files.ls(f"{root}/{_checked(address)}", detail=False):
                if path.rpartition("/")[2].removeprefix(_RELEASED).partition("-")[2] == queue:
                    files.rm_file(path)

    def owners(self, app: str, stored_before: float) -> dict[str, str | None]:
        """Map the address of each of an app's older blobs to the name of the record that owns it.

        The name is None for the remains of a blob whose deletion was interrupted.
        """
        files, root = self._root
        files.invalidate_cache()
        owners: dict[str, str | None] = {}
        for path in files.find(f"{root}/{OWNED}{app}"):
            address, _, filename = path.removeprefix(f"{root}/").rpartition("/")
            if (parts := _ADDRESS.fullmatch(address)) and int(parts[3]) < stored_before:
                owners.setdefault(address, None)
                if filename == "record":
                    with suppress(FileNotFoundError), files.open(path, "rb") as file:
                        owners[address] = file.read(_MAX_NAME_BYTES).decode()
        return owners

    def list(self) -> Iterator[Blob]:
        files, root = self._root
        files.invalidate_cache()
        found: dict[str, Blob] = {}
        for path in files.find(root):
            address, _, filename = path.removeprefix(f"{root}/").rpartition("/")
            if (parts := _ADDRESS.fullmatch(address)) and parts[1] != "record":
                new = Blob(address, parts[1] == "event", parts[2], int(parts[3]), int(parts[4]))
                blob = found.setdefault(address, new)
                marks = blob.released_at if filename.startswith(_RELEASED) else blob.handled_at
                at, _, queue = filename.removeprefix(_RELEASED).partition("-")
                if at.isdecimal():
                    marks[queue] = max(int(at), marks.get(queue, 0))
        yield from found.values()

    def delete(self, address: str) -> None:
        files, root = self._root
        with suppress(FileNotFoundError):  # Another worker has deleted it already.
            files.rm(f"{root}/{address}", recursive=True)

    def _mark(self, address: str, filename: str) -> None:
        if not _checked(address).startswith(OWNED):
            self._write(f"{address}/{filename}", b"")

    def _write(self, name: str, data: bytes) -> None:
        files, root = self._root
        path = f"{root}/{name}"
        if "file" not in files.protocol:
            files.pipe_file(path, data)
            return
        # An object store has stored the data durably when it answers, but a disk needs fsync.
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)
        if data:
            _sync(Path(path), up_to=Path(root).parent)

    @cached_property
    def _root(self) -> tuple[Any, str]:
        """The file system, and the path in it of the folder that holds all blobs."""
        if self._url.startswith("s3://"):
            from postroad.backends.sqs.s3 import S3Files

            bucket = S3Files(self._url)
            return bucket, f"{bucket.root.rstrip('/')}/{_FOLDER}"

        from fsspec import url_to_fs

        try:
            files, root = url_to_fs(self._url)
        except (ImportError, ValueError) as error:
            raise ConfigError(
                f"The blobs URL cannot be used: {error}. Give a folder, or a URL that fsspec knows."
            ) from None
        return files, f"{root.rstrip('/')}/{_FOLDER}"


def _checked(address: str) -> str:
    """The address comes from the sender, so make sure that it cannot lead out of the root."""
    if not _ADDRESS.fullmatch(address):
        raise InvalidMessage(f"{brief(address)} is not the address of a blob under the blob root.")
    return address


def _sync(file: Path, up_to: Path) -> None:
    """Call fsync on a file, and on each folder above it as far as `up_to`."""
    folders = [folder for folder in file.parents if folder.is_relative_to(up_to)]
    for path in [file, *(folders if os.name == "posix" else [])]:
        descriptor = os.open(path, os.O_RDWR if path == file else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
