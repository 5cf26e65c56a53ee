"""The installed tensorkeep, packed as a wheel again, for a logged model to take along."""

from __future__ import annotations

import base64
import email
import functools
import hashlib
import importlib.metadata
import io
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple


class Wheel(NamedTuple):
    name: str
    content: bytes


@functools.cache
def own_wheel() -> Wheel:
    """It has the library and not the command, which a server does not need."""
    distribution = importlib.metadata.distribution("tensorkeep")
    info = f"tensorkeep-{distribution.version}.dist-info"
    files = _package_files()
    for name in ("METADATA", "WHEEL", "licenses/LICENSE"):
        files[f"{info}/{name}"] = str(distribution.read_text(name)).encode()
    lines = [f"{name},sha256={_hash(content)},{len(content)}" for name, content in files.items()]
    record = "\n".join([*lines, f"{info}/RECORD,,\n"]).encode()

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for name, content in {**files, f"{info}/RECORD": record}.items():
            wheel.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    # MLflow reuses an environment whose requirements read the same, so the name tells builds apart.
    build = f"0{hashlib.sha256(record).hexdigest()[:8]}"
    tag = email.message_from_bytes(files[f"{info}/WHEEL"])["Tag"]
    return Wheel(f"tensorkeep-{distribution.version}-{build}-{tag}.whl", archive.getvalue())


def _package_files() -> dict[str, bytes]:
    # An editable install has two folders, and auditwheel adds one of libraries.
    folders = [Path(folder) for folder in sys.modules["tensorkeep"].__path__]
    folders += [folder.with_name("tensorkeep.libs") for folder in folders]
    return {
        file.relative_to(folder.parent).as_posix(): file.read_bytes()
        for folder in folders
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.parent.name != "__pycache__"
    }


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
