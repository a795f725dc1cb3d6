"""Tell a touch of freed storage, in whatever way a device reports it.

`sim` raises at once. On a GPU the kernel fails later, and whoever asks the device next says so in
words of its own: cuBLAS, NCCL, or NCCL's watchdog thread, which then aborts the process. Neither
an exception's type nor an exit code tells these from other faults, so this reads their text.
"""

from __future__ import annotations

import re
import signal

MEMORY_FAULT = "illegal memory access"
"""A known deviation whose `message` finds these words holds for every such report."""
SIGNALS = (signal.SIGSEGV, signal.SIGBUS)

_REPORTS = re.compile(
    r"illegal memory access|illegal address|ErrorIllegalAddress|misaligned address"
    r"|unspecified launch failure|Memory access fault by GPU|unhandled cuda error"
    r"|(CU|HIP)BLAS_STATUS_\w+|CUDNN_STATUS_EXECUTION_FAILED"
    r"|storage of size 0|data is not allocated"
)
_NO_MEMORY = re.compile("out of memory", re.IGNORECASE)


def reported_in(text: str) -> str:
    """The first line of an error or of a rank's output that reports one, if any does."""
    if _NO_MEMORY.search(text):  # cuBLAS and NCCL have the same words for that.
        return ""
    return next((line.strip() for line in text.splitlines() if _REPORTS.search(line)), "")
