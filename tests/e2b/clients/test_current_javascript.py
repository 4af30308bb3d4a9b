"""Runs tests/e2b/javascript. It is here because this suite has a server on a host with no route out."""

import os
import shutil
import subprocess
from pathlib import Path

from support import REPOSITORY
from support.command import PATIENCE
from support.needs import need


def test_the_javascript_clients(e2b_api, tmp_path):
    folder = Path(os.environ.get("JAVASCRIPT_ENVIRONMENT", REPOSITORY / "target/environments/javascript"))
    need((folder / "installed.json").exists(), "the javascript environment that scripts/test makes")
    (tmp_path / "node_modules").symlink_to(folder / "node_modules")
    script = shutil.copy(REPOSITORY / "tests/e2b/javascript/clients.mjs", tmp_path)
    env = e2b_api.environment()
    done = subprocess.run([folder / "bin/node", script], env=env, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (0, b"done\n"), done.stderr.decode()
