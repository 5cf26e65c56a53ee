"""Web servers and the Hugging Face Hub, which count requests and may refuse HEAD.

The first request is for the start of the file, and its answer gives the size and version too.
"""

from __future__ import annotations

import io
import logging
import re
import time
import urllib.parse
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensorkeep import _core
from tensorkeep._io._directory import Directory
from tensorkeep._io._remote import Remote, ServerError, failing_as_os_error, with_retries
from tensorkeep._io._streams import ForkGuard, Reader
from tensorkeep._io._transfers import replaced

_FIRST_BYTES = 32 << 10
_LONGEST_WAIT_SECONDS = 600


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    # Returns up to so many bytes of the body, and none at its end.
    read: Callable[[int], bytes]
    close: Callable[[], object]


Get = Callable[[dict[str, str]], Response]


class WebDirectory(Directory):
    def guarantees(self) -> _core.Guarantees:
        return _core.Guarantees()

    def open(self, name: str) -> Reader:
        file = self._child(name)
        with file.using_driver():
            return _open(file, lambda headers: _get_with_aiohttp(file, headers))

    def status(self, name: str) -> _core.Status | None:
        with suppress(FileNotFoundError):
            return _core.Status(False, self.open(name).size or 0)
        return None

    def _quote(self, name: str) -> str:
        # A web server would decode the name, and "%2e%2e/" leads out of the folder.
        return urllib.parse.quote(name)


class HubDirectory(Directory):
    def open(self, name: str) -> Reader:
        from huggingface_hub.utils import build_hf_headers, get_session

        file = self._child(name)

        def get(headers: dict[str, str]) -> Response:
            reply = get_session().get(url, headers=credentials | headers, timeout=60)
            return Response(
                reply.status_code, reply.headers, io.BytesIO(reply.content).read, reply.close
            )

        with file.using_driver():
            # The cached listing spares the quota. The request decides whether a file is there.
            if file.fs.isdir(file.path):
                raise IsADirectoryError("it is a folder")
            url, credentials = file.fs.url(file.path), build_hf_headers(token=file.fs.token)
            return _open(file, get)


def _open(file: Remote, get: Get) -> Reader:
    def first_request() -> Reader:
        response = _request(file, get, 0, _FIRST_BYTES)
        if response.status == 200:
            return _WholeResponse(file, response)
        return _RangedDownload(file, get, response)

    return with_retries(first_request)


def _request(file: Remote, get: Get, offset: int, count: int) -> Response:
    response = get({"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"})
    # An empty file has no first byte.
    if response.status in (200, 206, 416):
        return response
    response.close()
    wait = _seconds_asked_for(response.headers)
    if wait is not None and wait > _LONGEST_WAIT_SECONDS:
        raise PermissionError(
            f"the server answered {response.status}, and asks to wait {wait:.0f} s"
        )
    if wait is not None and wait > 10:
        logging.getLogger("tensorkeep").warning(
            "%s: the server asks to wait %.0f s", _core.printable(file.label), wait
        )
    raise ServerError(response.status, wait)


def _seconds_asked_for(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    # The Hub says when a quota that is used up starts again.
    quota = re.search(r"r=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(quota[1]) if quota else None


def _get_with_aiohttp(file: Remote, headers: dict[str, str]) -> Response:
    from aiohttp import ClientTimeout
    from fsspec.asyn import sync

    fs = file.fs
    # By default a whole response must arrive within five minutes.
    patience = (
        {}
        if "timeout" in fs.client_kwargs
        else {"timeout": ClientTimeout(sock_connect=60, sock_read=300)}
    )
    options = patience | fs.kwargs | {"headers": fs.kwargs.get("headers", {}) | headers}

    async def get() -> Any:
        session = await fs.set_session()
        return await session.get(fs.encode_url(file.path), **options)

    reply = sync(fs.loop, get)
    return Response(
        reply.status,
        reply.headers,
        read=lambda count: sync(fs.loop, reply.content.read, count),
        close=lambda: fs.loop.call_soon_threadsafe(reply.release),
    )


def _read_body(response: Response, out: memoryview) -> int:
    done = 0
    try:
        while done < len(out) and (data := response.read(len(out) - done)):
            out[done : done + len(data)] = data
            done += len(data)
    finally:
        response.close()
    return done


def _total_size(response: Response) -> str:
    return response.headers.get("Content-Range", "").rpartition("/")[2]


def _version(response: Response) -> str:
    tags = (response.headers.get(name, "") for name in ("ETag", "Last-Modified"))
    return " ".join([*tags, _total_size(response)])


class _RangedDownload(Reader):
    is_sequential = False
    counts_requests = True

    def __init__(self, file: Remote, get: Get, first: Response) -> None:
        self._file, self._get, self._fork_guard = file, get, ForkGuard()
        start = memoryview(bytearray(_FIRST_BYTES if first.status == 206 else 0))
        self._start = start[: _read_body(first, start)]
        self.name, self.version = file.label, _version(first)
        if _total_size(first).isdecimal():
            self.size = int(_total_size(first))
        elif len(self._start) < _FIRST_BYTES:
            self.size = len(self._start)
        else:
            self.size = int(file.describe()["size"])

    def read(self, offset: int, out: memoryview) -> int:
        if known := self._start[offset : offset + len(out)]:
            out[: len(known)] = known
            return len(known)
        self._fork_guard.check()
        # Both clients take requests from several threads.
        with failing_as_os_error(self._file.label, self._file.has_secrets):
            return with_retries(lambda: self._fetch(offset, out))

    def _fetch(self, offset: int, out: memoryview) -> int:
        response = _request(self._file, self._get, offset, len(out))
        sent = re.match(rf"bytes {offset}-(\d+)", response.headers.get("Content-Range", ""))
        if response.status == 416 or (sent and _version(response) != self.version):
            response.close()
            raise replaced()
        if not sent or int(sent[1]) < offset:
            response.close()
            raise OSError("the server sent another range than was asked for")
        # Some servers put a cap on a range.
        out = out[: int(sent[1]) + 1 - offset]
        if (count := _read_body(response, out)) != len(out):
            raise OSError(f"the connection closed after {count} of {len(out)} bytes")
        return count


class _WholeResponse(Reader):
    """The one response of a server that has no ranges."""

    def __init__(self, file: Remote, response: Response) -> None:
        self._file, self._response, self.name = file, response, file.label

    def read(self, offset: int, out: memoryview) -> int:
        with failing_as_os_error(self._file.label, self._file.has_secrets):
            data = self._response.read(len(out))
        if not data:
            self._response.close()
        out[: len(data)] = data
        return len(data)
