"""Crashes, load and hostile input. CI runs a little of each; scripts/endurance runs much more."""

from support.server_fixtures import *  # noqa: F403
