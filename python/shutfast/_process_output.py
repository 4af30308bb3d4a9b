"""What a process has printed and its caller has not read yet."""

from __future__ import annotations

import re
import threading
from collections import deque

_MAX_UNREAD_CHARACTERS = 16 << 20


class UnreadOutput:
    """Keeps the newest text, so that a process that nobody reads is never held up."""

    def __init__(self) -> None:
        self.missed = 0
        self._pieces: deque[str] = deque()
        self._length = 0
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        with self._lock:
            self._pieces.append(text)
            self._length += len(text)
            while self._length > _MAX_UNREAD_CHARACTERS:
                oldest = self._pieces.popleft()
                self._length -= len(oldest)
                self.missed += len(oldest.encode())

    def take(self, through: re.Pattern[str] | None = None) -> str | None:
        """All of the text, or as far as the end of the first match. None if there is no such text."""
        with self._lock:
            text = "".join(self._pieces)
            if through is None:
                end = len(text)
            elif match := through.search(text):
                end = match.end()
            else:
                return None
            self._pieces = deque([text[end:]] if text[end:] else [])
            self._length -= end
        return text[:end] if text or through else None

    def tail(self, length: int) -> str:
        with self._lock:
            return "".join(self._pieces)[-length:]
