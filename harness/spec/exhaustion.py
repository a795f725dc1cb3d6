"""Limits of the machine, which say nothing about a library.

torch and its backends pass on only the system's words for them.
"""

from __future__ import annotations

import errno
import os

_DISK = "Make room on the disk, or set TMPDIR and --basetemp to another."
_ADVICE = {
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`, or use fewer ranks.",
    errno.ENOSPC: _DISK,
    errno.EDQUOT: _DISK,
}


def advice(text: str) -> str:
    """What to do, if this text of an error reports such a limit."""
    return next((each for number, each in _ADVICE.items() if os.strerror(number) in text), "")
