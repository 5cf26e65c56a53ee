"""S3 through s3fs's client, for what fsspec lacks: conditional reads and concurrent parts."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tensorkeep._errors import UnsavableError
from tensorkeep._io._remote import Download, Remote, Upload

MIB = 1 << 20
# S3 takes up to 10,000 parts of 5 MiB to 5 GiB. A part is cut within one write of its target size.
MOST_PARTS, SMALLEST_PART, LARGEST_PART = 10_000, 8 * MIB, 5 * 1024 * MIB - 4 * MIB
_BYTES_IN_FLIGHT = 64 * MIB


def part_size(size: int) -> int:
    if size > MOST_PARTS * LARGEST_PART:
        raise UnsavableError(f"{size} bytes are more than S3 takes in one object")
    return max(SMALLEST_PART, -(-size // MOST_PARTS))


class S3Download(Download):
    def _fetch(self, offset: int, out: memoryview) -> None:
        from fsspec.asyn import sync

        fs = self._remote.fs
        bucket, key, version = fs.split_path(self._remote.path)
        etag = self._info.get("ETag")
        response = fs.call_s3(
            "get_object",
            fs.kwargs,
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

    def __init__(self, remote: Remote) -> None:
        super().__init__(remote)
        bucket, key, _ = remote.fs.split_path(remote.path)
        self._address = {"Bucket": bucket, "Key": key}
        self._pending: list[bytes] = []
        self._sending: deque[Future[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []
        self._pool: ThreadPoolExecutor | None = None

    def abort(self) -> None:
        if self._pool is not None:
            # A part that arrived after the abort would be kept, and charged for.
            self._pool.shutdown(cancel_futures=True)
            self._call("abort_multipart_upload")

    def _begin(self, size: int) -> None:
        self._part_size = part_size(size)
        self._most_sending = max(2, _BYTES_IN_FLIGHT // self._part_size)
        if size > self._part_size:
            created = self._call("create_multipart_upload")
            self._address["UploadId"] = created["UploadId"]
            self._receipt = ("ETag", f"Checksum{created.get('ChecksumAlgorithm')}")
            self._pool = ThreadPoolExecutor(self._most_sending)

    def _write(self, data: bytes) -> None:
        self._pending.append(data)
        if self._pool is not None and sum(map(len, self._pending)) >= self._part_size:
            self._send_pending(self._pool)

    def _commit(self) -> None:
        if self._pool is None:
            self._call("put_object", Body=b"".join(self._pending))
            return
        if self._pending:
            self._send_pending(self._pool)
        parts = self._sent + [part.result() for part in self._sending]
        self._pool.shutdown()
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def _send_pending(self, pool: ThreadPoolExecutor) -> None:
        if len(self._sending) == self._most_sending:
            self._sent.append(self._sending.popleft().result())
        number = len(self._sent) + len(self._sending) + 1
        self._sending.append(pool.submit(self._send, number, b"".join(self._pending)))
        self._pending.clear()

    def _send(self, number: int, body: bytes) -> dict[str, Any]:
        reply = self._call("upload_part", PartNumber=number, Body=body)
        return {"PartNumber": number} | {k: reply[k] for k in self._receipt if k in reply}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._remote.fs.call_s3(method, **self._address, **arguments)
