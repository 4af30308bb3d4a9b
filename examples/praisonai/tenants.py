"""Code that may use one tenant's folder cannot read the next one's. It calls no model."""

import tempfile
from pathlib import Path

from praisonaiagents import Agent
from praisonaiagents.sandbox import SandboxConfig

import shutfast.praisonai

shutfast.praisonai.install()

with tempfile.TemporaryDirectory() as root:
    notes = {tenant: Path(root, tenant, "notes.txt") for tenant in ("tenant-a", "tenant-b")}
    for tenant, file in notes.items():
        file.parent.mkdir()
        file.write_text(f"notes of {tenant}")

    config = SandboxConfig.native(writable_paths=[str(notes["tenant-a"].parent)])
    agent = Agent(instructions="Read notes.", sandbox=config)
    for tenant, file in notes.items():
        result = agent.execute_code_sync(f"print(open({str(file)!r}).read())")
        output, _, _note = (result.stdout or result.stderr).partition("\nshutfast: ")
        print(f"{tenant}: {output.splitlines()[-1]}")
