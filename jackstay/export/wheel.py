"""The running jackstay as a wheel, so that an image holds the very code that exported it."""

import base64
import hashlib
import io
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from jackstay.repository.templates import TEMPLATE_DIRS

_PACKAGE = Path(__file__).parents[1]
_METADATA = ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE")


def pack_wheel() -> tuple[str, bytes]:
    """The file's name and its content, which is the same for the same code."""
    installed = metadata.distribution("jackstay")
    stem = f"jackstay-{installed.version}"
    files = _read_tree(_PACKAGE, "jackstay")
    for folder in TEMPLATE_DIRS:
        files |= _read_tree(folder, "jackstay/model_repo_templates")
    for name in _METADATA:
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    record_name = f"{stem}.dist-info/RECORD"
    files[record_name] = "".join([*record, f"{record_name},,\n"]).encode()

    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _read_tree(folder: Path, prefix: str) -> dict[str, bytes]:
    return {
        f"{prefix}/{path.relative_to(folder)}": path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".py", ".jinja", ".typed")
    }


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
