"""What a process has printed and its caller has not read yet."""

from __future__ import annotations

import re
import threading
from collections import deque

_MAX_UNREAD_CHARACTERS = 16 << 20
# Shorter pieces are joined, since each costs memory beyond its text.
_MIN_PIECE_CHARACTERS = 4096


class UnreadOutput:
    """Keeps the newest text, so that a process that nobody reads is never held up.

    The text that is taken after some was dropped begins with a line that says so, as in a result.
    """

    def __init__(self) -> None:
        self.missed = 0
        self._reported_missed = 0
        self._pieces: deque[str] = deque()
        self._length = 0
        self._lock = threading.Lock()

    def has_room_for(self, text: str) -> bool:
        return not self._length or self._length + len(text) <= _MAX_UNREAD_CHARACTERS

    def add(self, text: str) -> None:
        with self._lock:
            while not self.has_room_for(text):
                self.missed += len(self._pop_oldest().encode())
            if self._pieces and len(self._pieces[-1]) < _MIN_PIECE_CHARACTERS:
                self._pieces[-1] += text
            else:
                self._pieces.append(text)
            self._length += len(text)

    def take_oldest(self) -> str | None:
        with self._lock:
            return self._report_missed() + self._pop_oldest() if self._pieces else None

    def take(self, through: re.Pattern[str] | None = None) -> str | None:
        """All of the text, or as far as the end of the first match. None if there is no such text."""
        with self._lock:
            text = "".join(self._pieces)
            if through is None and text:
                end = len(text)
            elif through and (match := through.search(text)):
                end = match.end()
            else:
                return None
            self._pieces = deque([text[end:]] if text[end:] else [])
            self._length -= end
            return self._report_missed() + text[:end]

    def tail(self, length: int) -> str:
        with self._lock:
            return "".join(self._pieces)[-length:]

    def _pop_oldest(self) -> str:
        oldest = self._pieces.popleft()
        self._length -= len(oldest)
        return oldest

    def _report_missed(self) -> str:
        left_out = self.missed - self._reported_missed
        self._reported_missed += left_out
        return f"\n[shutfast: {left_out} bytes are left out]\n" if left_out else ""
