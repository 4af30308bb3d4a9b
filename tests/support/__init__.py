"""What every suite shares: the binary, the users it runs as, canaries, and a view of the host."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
