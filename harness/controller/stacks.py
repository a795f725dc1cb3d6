"""Read the stacks that faulthandler writes."""

from __future__ import annotations

import linecache
import re

_FRAME = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d+) in (?P<name>.*)')
_RUNNER = re.compile(
    r"/(_pytest|pluggy|unittest)/|/worker/(rank_session|__main__)\.py|<frozen (runpy|importlib)"
)
_WAITS_IN = ("/torch/distributed/distributed_c10d.py", "/torch/_ops.py", "/simulator/")
_WAITS_AT = re.compile(r"\b(wait|synchronize|item|tolist|cpu)\(")
_READS_IN = ("/torch/_tensor.py", "/torch/_tensor_str.py")
_READS_AT = re.compile(
    r"\.(to|copy_|numpy|nonzero|unique|equal|allclose)\(|(?<![\w.])(float|int|bool)\("
)
"""NCCL's calls return at once, and the rank blocks where it next needs a value on the host."""


def tidy_stacks(text: str) -> str:
    """Drop the frames of pytest and of the harness, and show each stack's innermost line."""
    lines: list[str] = []
    for line in text.splitlines():
        frame = _FRAME.fullmatch(line)
        if line.startswith("Extension modules:") or (frame and _RUNNER.search(frame["file"])):
            continue
        if line == "  <no Python frame>" and lines:
            lines.pop()
        elif line.strip():
            innermost = bool(lines) and lines[-1].endswith("(most recent call first):")
            lines.append(re.sub(r"hread 0x\w+", "hread", line))
            if frame and innermost and (source := _source(frame)):
                lines.append(f"    {source}")
    return "\n".join(lines)


def is_waiting(text: str) -> bool:
    """Whether some thread stands in a collective, or in a wait for the device."""
    for stack in text.split("(most recent call first):\n")[1:]:
        frame = _FRAME.match(stack)
        if not frame or frame["file"].endswith(("/threading.py", "/subprocess.py")):
            continue
        if any(part in frame["file"] for part in _WAITS_IN) or _WAITS_AT.search(_source(frame)):
            return True
        reads = frame["file"].endswith(_READS_IN) or _READS_AT.search(_source(frame))
        if reads and "sleep(" not in _source(frame):
            return True
    return False


def _source(frame: re.Match[str]) -> str:
    return linecache.getline(frame["file"], int(frame["line"])).strip()
