"""The Lua scripts. Redis has no `require`, so each is linked here with the modules that it uses.

An entry script opens with its KEYS, ARGV and reply. A file in modules/ or policies/ returns a
value. In each call it is run once, when it is first required, so a module that few calls need is
required where it is used.
"""

import hashlib
import re
from functools import cache
from importlib.resources import files

from banditd_service.domain import history, limits
from banditd_service.domain.experiment import Policy
from banditd_service.store import codec, records
from banditd_service.store.redis.router import Script

STEP_MS = 5000  # how far Redis's clock may leap and be believed at once
# A list goes in pieces that end at multiples of this, whatever a script call got done. A resent
# batch therefore meets its remembered answers at the same positions, on any replica.
PIECE = 250

# The scripts have these too, among the constants of modules/protocol.lua. Times are in ms.
_SHARED = {
    "NEWEST_FORMAT": codec.NEWEST_FORMAT,
    "STEP": STEP_MS,
    "PIECE": PIECE,
    "REQUEST_TTL": limits.REQUEST_ID_TTL_MS,
    "MOST_REPORTS": limits.MAX_REPORTS_PER_DECISION,
    "MOST_IDS": limits.MAX_IDS_PER_PERSON,
    "CHANGES_KEPT": limits.MAX_CHANGES_KEPT,
    "MOST_ERAS": history.MOST_SEGMENT_ERAS,
    "FIRST_HOUR": history.FIRST_HOUR_MS,
    "SHARE_OF_AGE": history.SHARE_OF_AGE,
    "NARROWEST": history.NARROWEST_MS,
    "PERIOD_DECISIONS": history.PERIOD_DECISIONS,
    "KINDS": records.KINDS,
    "LATE_PART": records.LATE_PART,
    "TAKEN_BACK": records.TAKEN_BACK,
}

_REQUIRE = re.compile(r"require\('(\w+)'\)")
# One function holds all the modules, since Redis would make a closure for each in every call.
_PROLOGUE = (
    "local loaded = {} local function require(name) local module = loaded[name] "
    "if module then return module "
)
_MODULE = "elseif name == '{name}' then module = (function() {body} end)() "
_EPILOGUE = "end loaded[name] = module return module end "
# Redis would build the table of protocol.lua's constants anew for every call, at a tenth of the
# call's cost. So they are taken out of the table and put where they are used.
_CONSTANT = re.compile(r"\b([A-Z_]+) = ('[^']*'|[\d.]+),")
_USE_OF_CONSTANT = re.compile(r"\bprotocol\.([A-Z_]+)\b")


@cache
def script(name: str, policy: Policy | None = None) -> Script:
    return link(f"{name}.lua", _read(f"{name}.lua"), policy)


def link(entry: str, source: str, policy: Policy | None = None) -> Script:
    """`require('policy')` gives this policy."""
    protocol = _read("modules/protocol.lua")
    constants = dict(_CONSTANT.findall(protocol)) | _SHARED
    chunks: dict[str, str] = {}  # by file

    def resolve(text: str) -> str:
        for name in _REQUIRE.findall(text):
            path = f"policies/{policy.name}" if policy and name == "policy" else f"modules/{name}"
            if (file := f"{path}.lua") not in chunks:
                chunks[file] = ""  # so that those that are nearest to the entry are found soonest
                body = resolve(_CONSTANT.sub("", protocol) if name == "protocol" else _read(file))
                chunks[file] = _MODULE.format(name=name, body=body)
        return _USE_OF_CONSTANT.sub(lambda use: str(constants[use[1]]), text)

    main = _EPILOGUE + resolve(source)
    chunks[entry] = main
    linked = _PROLOGUE + "".join(chunks.values())
    places = (f"{file}:{n + 1}" for file, text in chunks.items() for n in range(text.count("\n")))
    sha = hashlib.sha1(linked.encode(), usedforsecurity=False).hexdigest()
    return Script(linked, sha, tuple(places))


def _read(file: str) -> str:
    return files(__name__).joinpath(file).read_text("utf-8")
