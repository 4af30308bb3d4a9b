"""With SHUTFAST_TEST_QUICK set, a test that would run as both users runs as one, chosen by its name.

The conformance suite in an image always does so, unless SHUTFAST_TEST_BACKENDS asks for it.
"""

import os
import re
import zlib
from collections import defaultdict

import pytest

# Who starts shutfast matters most to these.
ALWAYS_BOTH = re.compile(r"native-plain|^(native|landlock|kernels|released)/")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    is_quick = os.environ.get("SHUTFAST_TEST_QUICK")
    is_image_asked_for = os.environ.get("SHUTFAST_TEST_BACKENDS")
    twins = defaultdict(list)
    for item in items:
        is_spared_image = "image-plain" in item.nodeid and not is_image_asked_for
        if is_spared_image or (is_quick and not ALWAYS_BOTH.search(item.nodeid)):
            twins[re.sub(r"\b(root|ordinary)\b", "", item.nodeid)].append(item)
    spared = {pair[zlib.crc32(name.encode()) % 2] for name, pair in twins.items() if len(pair) == 2}
    config.hook.pytest_deselected(items=list(spared))
    items[:] = [item for item in items if item not in spared]
