"""Refuses a skill's script whose name leads out of the skill's folder.

The model chooses both names. DB-GPT joins them to a path unchecked, and shows the model that host file as
the script's source, unless the call to run it raises.
"""

from __future__ import annotations

import functools
from pathlib import PurePath
from types import ModuleType
from typing import Any

from shutfast._errors import DeniedError

MODULE = "dbgpt.agent.skill.manage"


def guard(module: ModuleType) -> None:
    original = module.SkillManager.execute_skill_script_file

    @functools.wraps(original)
    async def guarded(
        manager: object, skill_name: str, script_file_name: str, *rest: Any, **more: Any
    ) -> Any:
        _check(skill_name, script_file_name)
        return await original(manager, skill_name, script_file_name, *rest, **more)

    module.SkillManager.execute_skill_script_file = guarded


def _check(skill: str, script: str) -> None:
    # DB-GPT drops leading slashes and then `scripts/`, after which the rest may be absolute again.
    script = script.lstrip("/\\")
    for name in script, script.removeprefix("scripts/"), script.removeprefix("scripts\\"):
        path = PurePath(skill, name)
        if path.is_absolute() or ".." in path.parts or not PurePath(skill).parts:
            message = "nothing ran: that script is outside the skill's folder"
            raise DeniedError(message, "name one of its scripts")
