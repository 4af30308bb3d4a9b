"""These need the rig: run them under scripts/engines."""

from support.server_fixtures import *  # noqa: F403
