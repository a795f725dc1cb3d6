"""Write a file so that a reader never sees half of it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def replace_file(path: Path, text: str, like: Path | None = None) -> None:
    """It keeps its mode, or gets that of `like`."""
    data = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:100]}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if (like or path).exists():
            shutil.copymode(like or path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
