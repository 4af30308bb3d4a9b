"""What a release promised. To record additions: SHUTFAST_TEST_RECORD=1 scripts/test tests/released"""

from support.server_fixtures import *  # noqa: F403
