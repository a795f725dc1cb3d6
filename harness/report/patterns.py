"""Search with a user's regular expression, which may backtrack without end."""

from __future__ import annotations

import re
import signal
import threading
from typing import NoReturn

MOST_SECONDS = 1
"""Of processor time, so that a busy machine changes nothing."""


def is_found(pattern: str, text: str) -> bool:
    """Raises `TimeoutError` past the limit, which Python can enforce only in the main thread."""
    compiled = re.compile(pattern)
    if threading.current_thread() is not threading.main_thread():
        return compiled.search(text) is not None
    handler = signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
    try:
        return compiled.search(text) is not None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError
