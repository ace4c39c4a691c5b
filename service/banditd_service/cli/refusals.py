"""The service's refusals, with each field of the API named as the user would type it."""

import re
from collections.abc import Mapping

# A message has users' text in quotes. Outside them, a word is a field only where one is expected,
# since `name`, `clip` and `control` are plain English too.
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_FIELD_OR_QUOTED = re.compile(
    rf"""
      (?: ^ | (?<=\() )                                      # "arms[0].prior.mean is 5"
      (?P<subject> [a-z_]+ (?: \.[a-z_]+ | \[ (?: \d* | {_QUOTED} ) \] )* )
      (?= \ (?: is | was | has | lacks | names | must | holds | cannot ) \  )
    | \b (?P<lead>
          (?: (?<!is\ ) set | with | but ) \                 # "set reopen to run it again"
        | (?: and | or | beside | give | than | key\ of ) \  # "greater than reward_min"
          (?= [a-z]+ _ )
      )
      (?P<field> [a-z_]+ ) (?= [ ,;] | $ )
    | {_QUOTED}
    """,
    re.VERBOSE,
)
_INDEX = re.compile(r"\[.*\]")
# The parts of these have flags of their own.
_GROUP = re.compile(r"^(arms?|auto_conclude)\.")
# Where a command's parameter is not named for the field.
_PARAMETERS = {
    "arms.name": "arms",
    "arm.name": "arm",
    "experiment": "name",
    "reward": "value",
    "target": "server",
    "true_means": "true_mean",
    "segment_by": "segment_column",
}


def as_typed(message: str, spellings: Mapping[str, str]) -> str:
    """`spellings` has a command's flags and arguments, by the names of its parameters."""

    def spell(field: str) -> str:
        path = _INDEX.sub("", field)
        name = _PARAMETERS.get(path, "")
        first, *parts = [name] if name in spellings else _GROUP.sub("", path).split(".")
        key = found[0] if (found := re.search(_QUOTED, field)) else ""
        return " ".join([spellings[first], *parts, key]).rstrip() if first in spellings else field

    def replace(found: re.Match[str]) -> str:
        if found["subject"]:
            return spell(found["subject"])
        if found["field"] and (flag := spell(found["field"])).startswith("--"):
            return found["lead"] + flag
        return found[0]

    return _FIELD_OR_QUOTED.sub(replace, message)
