"""S3 through s3fs's client, for what fsspec lacks: conditional reads and concurrent parts."""

from __future__ import annotations

import base64
import concurrent.futures
import hashlib
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from tensorkeep import _core
from tensorkeep._errors import UnsavableError
from tensorkeep._io._directory import Directory
from tensorkeep._io._remote import Remote
from tensorkeep._io._streams import Reader, Writer
from tensorkeep._io._transfers import Download, Upload

MIB = 1 << 20
# S3 takes up to 10,000 parts of 5 MiB to 5 GiB. A part is cut within one write of its target size.
MOST_PARTS, SMALLEST_PART, LARGEST_PART = 10_000, 8 * MIB, 5 * 1024 * MIB - 4 * MIB
_BYTES_IN_FLIGHT = 80 * MIB  # A part on each of the ten connections that botocore allows.


def part_size(size: int) -> int:
    if size > MOST_PARTS * LARGEST_PART:
        raise UnsavableError(f"{size} bytes are more than S3 takes in one object")
    return max(SMALLEST_PART, -(-size // MOST_PARTS))


def parts_in_flight(size: int) -> int:
    return max(2, _BYTES_IN_FLIGHT // size)


class S3Directory(Directory):
    def guarantees(self) -> _core.Guarantees:
        return _core.Guarantees(replaces_atomically=True, creates_exclusively=True)

    def create(self, name: str, if_absent: bool) -> Writer:
        return S3Upload(self._child(name), if_absent)

    def _open(self, file: Remote, info: Mapping[str, Any]) -> Reader:
        return S3Download(file, info)


class S3Download(Download):
    def _fetch(self, offset: int, out: memoryview) -> None:
        from fsspec.asyn import sync

        fs = self._remote.fs
        bucket, key, version = fs.split_path(self._remote.path)
        etag = self._info.get("ETag")
        response = fs.call_s3(
            "get_object",
            fs.kwargs,
            fs.req_kw,
            Bucket=bucket,
            Key=key,
            Range=f"bytes={offset}-{offset + len(out) - 1}",
            **({"IfMatch": etag} if etag else {}),
            **({"VersionId": version} if version else {}),
        )

        async def receive() -> None:
            body, done = response["Body"], 0
            try:
                # Not every server that speaks S3 honours the condition.
                if response.get("ETag", "") != etag or response["ContentLength"] != len(out):
                    raise OSError("the server sent another range or version than was asked for")
                while data := await body.read(MIB):
                    out[done : done + len(data)] = data
                    done += len(data)
            finally:
                body.close()
            if done != len(out):
                raise OSError(f"the connection closed after {done} of {len(out)} bytes")

        sync(fs.loop, receive)


class S3Upload(Upload):
    """The object changes in one step, when the last request completes the upload."""

    def _begin(self) -> None:
        bucket, key, _ = self._remote.fs.split_path(self._remote.path)
        self._address = {"Bucket": bucket, "Key": key}
        self._pending: list[bytes] = []
        self._parts: list[Future[Any]] = []
        self._sending: deque[Future[Any]] = deque()
        self._part_size = part_size(self._size)
        self._is_multipart = self._size > self._part_size
        if self._is_multipart:
            created = self._start("create_multipart_upload").result()
            self._address["UploadId"] = created["UploadId"]
            self._receipt = ("ETag", f"Checksum{created.get('ChecksumAlgorithm')}")

    def _write(self, data: bytes) -> None:
        self._pending.append(data)
        if self._is_multipart and sum(map(len, self._pending)) >= self._part_size:
            self._send_pending()

    def _commit(self) -> None:
        if not self._is_multipart:
            # Without the digest, SeaweedFS stores an empty object if the body never comes.
            body = b"".join(self._pending)
            digest = hashlib.md5(body, usedforsecurity=False).digest()
            return self._finish(
                "put_object", Body=body, ContentMD5=base64.b64encode(digest).decode()
            )
        if self._pending:
            self._send_pending()
        parts = []
        for number, part in enumerate(self._parts, 1):
            reply = part.result()
            parts.append(
                {"PartNumber": number} | {k: reply[k] for k in self._receipt if k in reply}
            )
        self._finish("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def _abort(self) -> None:
        if self._is_multipart:
            # A part that arrived after the abort would be kept, and charged for.
            concurrent.futures.wait(self._sending)
            self._start("abort_multipart_upload").result()

    def _send_pending(self) -> None:
        if len(self._sending) == parts_in_flight(self._part_size):
            self._sending[0].result()
            self._sending.popleft()
        part = self._start(
            "upload_part", PartNumber=len(self._parts) + 1, Body=b"".join(self._pending)
        )
        self._parts.append(part)
        self._sending.append(part)
        self._pending.clear()

    def _finish(self, method: str, **arguments: Any) -> None:
        condition = {"IfNoneMatch": "*"} if self._if_absent else {}
        try:
            self._start(method, **arguments, **condition).result()
        except OSError as error:
            reply = getattr(error.__cause__, "response", {})
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if self._if_absent and status in (409, 412):
                raise FileExistsError("it exists") from None
            raise

    def _start(self, method: str, **arguments: Any) -> Future[Any]:
        """On fsspec's loop, which unlike a pool of threads outlasts the main thread."""
        import asyncio

        fs = self._remote.fs
        # Older s3fs leaves out req_kw, which says that the requester pays.
        request = fs._call_s3(method, fs.req_kw, **self._address, **arguments)
        return asyncio.run_coroutine_threadsafe(request, fs.loop)
