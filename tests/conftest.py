import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.debian", "support.fixtures", "support.quick"]
