"""The Lua scripts, each joined at load from its file and the pieces that it includes."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from banditd_service.domain.experiment import Policy

_INCLUDE = re.compile(r"^--include (\S+)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Script:
    source: str
    sha: str


def lua_source(name: str, policy: Policy | None = None) -> str:
    def included(line: re.Match[str]) -> str:
        return lua_source(f"policies/{policy}" if line[1] == "policy" else line[1], policy)

    text = files("banditd_service.store").joinpath(f"lua/{name}.lua").read_text("utf-8")
    return _INCLUDE.sub(included, text)


@cache
def script(name: str, policy: Policy | None = None) -> Script:
    source = lua_source(name, policy)
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())
