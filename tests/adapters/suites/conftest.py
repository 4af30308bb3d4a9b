from support.package_fixtures import *  # noqa: F403
