"""Arguments and flags that several commands share, and their values as people type them.

Each of an experiment's settings gets a flag from its declaration. A group of settings has a switch,
and a flag for each part. A list of groups has one flag, repeated, as in NAME,PART=VALUE,SWITCH.
"""

import csv
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Annotated, Any, TypeVar

import typer

import banditd
from banditd._arguments import DURATION_ADVICE, parse_duration
from banditd_service.domain import kinds
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Experiment, Prior
from banditd_service.domain.settings import Setting, settings_of


def option(metavar: str, help_: str) -> Any:
    """A flag that takes a value, which the help shows as `metavar`."""
    return typer.Option(metavar=metavar, help=help_)


def env_flag(usage: str, help_: str, **more: Any) -> Any:
    """A flag that is also a variable: "--data-dir PATH" is BANDITD_DATA_DIR."""
    flag, _, metavar = usage.partition(" ")
    variable = "BANDITD_" + flag[2:].upper().replace("-", "_")
    return typer.Option(flag, envvar=variable, metavar=metavar or None, help=help_, **more)


Name = Annotated[str, typer.Argument(help="The experiment.")]

# From the client, since the service's own list would load numpy for every command.
POLICY_NAMES = [policy.value for policy in banditd.Policy if policy is not banditd.Policy.UNKNOWN]
POLICY_HELP = f"One of {', '.join(POLICY_NAMES)}."
PolicyName = Annotated[str, option("NAME", POLICY_HELP)]

# It refuses 10.000, which is ten in some countries and ten thousand in others.
_WHOLE = re.compile(r"[-+]?((\d+|[1-9]\d*([,_]\d{3})+)(\.00?)?|\d+(\.\d+)?[eE]\+?\d+)")

_T = TypeVar("_T")
Command = TypeVar("Command", bound=Callable[..., None])

# The name and the arms are a command's own arguments.
AT_CREATION = [each for each in settings_of(Experiment) if each.name not in ("name", "arms")]
CHANGEABLE = [each for each in AT_CREATION if each.may_change]

# For the help: the defaults that depend on other settings, and so are not in the declarations.
_DERIVED_DEFAULTS = {
    "control": "the first arm",
    "policy": "ucb1",
    "alpha": "2, or 6 with --sigma",
    "default_reward": "the least reward, or 0 for a sum",
    "uniform_share": "0, or 0.05 with --segment-by",
}


def duration(field: str, text: str) -> timedelta:
    if (parsed := parse_duration(text)) is None:
        raise InvalidField(f"{field} is {quote(text)}; use {DURATION_ADVICE}")
    return parsed


def fraction(text: str) -> float:
    """As `float`, but 5% is 0.05."""
    return float(re.sub(r"(?<=[\d.])\s*%\s*$", "e-2", text))


def share(field: str, text: str) -> float:
    """Takes 0.05 and 5%. A bare 5 is refused, since a bare 1 means everybody."""
    shown = quote(text)
    with suppress(ValueError):
        if 0 <= (number := fraction(text)) <= 1:
            return number
        shown = text if "%" in text else repr(number)
    raise InvalidField(
        f"{field} is {shown}; use a number from 0 to 1 or a percentage, such as 0.05 or 5%"
    )


def is_share(kind: kinds.Kind) -> bool:
    return kind == kinds.Number(0, 1)


def decisions(text: str | int) -> int:
    """A parser for typer. It takes 10000, 10,000 and 1e4."""
    if parse_duration(text := str(text).strip()):
        raise typer.BadParameter(
            f"a simulation has no clock; give the number of decisions that you make in {text}"
        )
    if _WHOLE.fullmatch(text) and (number := float(text.replace(",", ""))).is_integer():
        return int(number)
    raise typer.BadParameter(f"{quote(text)} is no number of decisions; give one such as 5000")


def listed(flag: str, texts: Iterable[str] | None) -> list[str]:
    """The names in a flag that is repeated or has commas. As in CSV, double quotes keep a comma."""
    try:
        rows = [next(csv.reader([text], skipinitialspace=True)) or [""] for text in texts or ()]
    except csv.Error:
        raise InvalidField(f"{flag} has a line break; put commas between the names") from None
    return [name.strip() for row in rows for name in row]


def once(flag: str, items: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """As `dict`, which would drop the earlier of two values without a word."""
    values: dict[str, _T] = {}
    for key, value in items:
        if key in values and values[key] != value:
            raise InvalidField(
                f"{flag} has {quote(key)} twice, with different values; give it once"
            )
        values[key] = value
    return values


def client_type(group: type) -> Any:
    """The client's dataclass for a group of settings, which has the same name."""
    return getattr(banditd, group.__name__)


def pairs(
    field: str, texts: Iterable[str], arms: Iterable[str], sign: str = "=", form: str = "VALUE"
) -> dict[str, str]:
    """Splits each ARM=VALUE. Either side may hold the sign, so the arms' names say where."""
    longest_first = sorted(arms, key=len, reverse=True)
    values = []
    for text in texts:
        arm = next((arm for arm in longest_first if text.startswith(arm + sign)), None)
        if arm is None:
            raise InvalidField(
                f"{field} is {quote(text)}; use ARM{sign}{form}, with one of the arms"
            )
        values.append((arm, text[len(arm) + 1 :]))
    return once(field, values)


def numbers(flag: str, texts: Iterable[str], arms: Iterable[str]) -> dict[str, float]:
    """Reads each ARM=NUMBER."""
    values = {}
    for arm, text in pairs(flag, texts, arms, form="NUMBER").items():
        try:
            values[arm] = float(text)
        except ValueError:
            raise InvalidField(f"{flag} has {quote(text)}; use a number") from None
    return values


def is_fixed(flag: str) -> bool:
    """Whether it is the flag of a setting that only `create` takes."""
    fixed = (_flag(each) for each in AT_CREATION if not each.may_change)
    return flag.replace("--no-", "--", 1) in fixed


def with_flags(settings: Iterable[Setting], *, show_defaults: bool) -> Callable[[Command], Command]:
    """Gives a command these settings' flags. They reach its `**flags`, as None if not given."""

    def decorate(command: Command) -> Command:
        *own, last, _ = inspect.signature(command).parameters.values()
        flags = [
            last.replace(name=part.name, default=None, annotation=_option(part, show_defaults))
            for each in settings
            for part in (each, *_parts(each))
        ]
        command.__signature__ = inspect.Signature([*own, *flags, last])  # type: ignore[attr-defined]
        return command

    return decorate


def read_flags(
    settings: Iterable[Setting], flags: Mapping[str, Any], current: object = None
) -> dict[str, Any]:
    """The client's arguments for the flags given. A group keeps the parts that they leave out."""
    arguments = {}
    for each in settings:
        value = flags[each.name]
        if isinstance(each.kind, kinds.Duration) and value is not None:
            is_off = _may_be_off(each) and value.strip().lower() == "off"
            value = False if is_off else duration(_flag(each), value)
        elif is_share(each.kind) and value is not None:
            value = share(_flag(each), value)
        elif isinstance(each.kind, kinds.Names):
            value = listed(_flag(each), value) or None
        elif isinstance(each.kind, kinds.GroupList):
            known = {group.name: group for group in getattr(current, each.name, ())}
            groups = [_group(each, each.kind.of, text, known) for text in value or ()]
            value = [*once(_flag(each), ((one.name, one) for one in groups)).values()] or None
        elif isinstance(each.kind, kinds.Group):
            parts = read_flags(_parts(each), flags)
            if parts and value is False:
                part = next(_flag(one) for one in _parts(each) if one.name in parts)
                raise InvalidField(f"--no-{_flag(each)[2:]} is given beside {part}; drop one")
            if parts or value:
                group = getattr(current, each.name, None) or client_type(each.kind.of)()
                value = replace(group, **parts)
        if value is not None:
            arguments[each.name] = value
    return arguments


def _group(each: Setting, of: type, text: str, known: Mapping[str, Any]) -> Any:
    name, *parts = (part.strip() for part in text.split(","))
    return replace(known.get(name) or client_type(of)(name), **_values(_flag(each), of, parts))


def read_prior(text: str) -> banditd.Prior:
    values = _values("--prior", Prior, [part.strip() for part in text.split(",")])
    if len(values) < len(settings_of(Prior)):
        raise InvalidField(f"--prior is {quote(text)}; give both, as in pulls=200,mean=0.05")
    return banditd.Prior(**values)


def _values(flag: str, of: type, parts: Iterable[str]) -> dict[str, Any]:
    declared = {part.name: part.kind for part in settings_of(of) if part.name != "name"}
    values = []
    for part in parts:
        key, equals, value = (word.strip() for word in part.partition("="))
        if (key := key.replace("-", "_")) not in declared:
            raise InvalidField(
                f"{flag} has {quote(part)}; use {', '.join(declared)}, "
                "or repeat the flag for another name"
            )
        try:
            values.append((key, _part(declared[key], value if equals else None)))
        except (KeyError, ValueError):
            form = "NUMBER" if isinstance(declared[key], kinds.Number) else key.upper()
            wanted = key if isinstance(declared[key], kinds.Flag) else f"{key}={form}"
            raise InvalidField(f"{flag} has {quote(part)}; write {wanted}") from None
    return once(flag, values)


def _part(kind: kinds.Kind, text: str | None) -> Any:
    if isinstance(kind, kinds.Flag):
        return text is None or {"true": True, "false": False}[text.lower()]
    if text is None:
        raise ValueError("only a switch needs no value")
    return float(text) if isinstance(kind, kinds.Number) else text


def _parts(each: Setting) -> tuple[Setting, ...]:
    return settings_of(each.kind.of) if isinstance(each.kind, kinds.Group) else ()


def _may_be_off(each: Setting) -> bool:
    return each.default is None and each.may_change


def _flag(each: Setting) -> str:
    return "--" + each.name.replace("_", "-")


def _option(each: Setting, show_default: bool) -> Any:
    help_ = POLICY_HELP if isinstance(each.kind, kinds.PolicyChoice) else each.help
    if isinstance(each.kind, kinds.Flag | kinds.Group):
        if parts := _parts(each):
            help_ += f" Implied by {', '.join(map(_flag, parts))}."
        switch = f"{_flag(each)}/--no-{_flag(each)[2:]}"
        return Annotated[bool | None, typer.Option(switch, help=help_)]
    value_type, metavar, advice = _value_of(each.kind)
    if not show_default:
        advice += " Or off." * (metavar == "DURATION" and _may_be_off(each))
    elif each.name in _DERIVED_DEFAULTS:
        advice += f" Default: {_DERIVED_DEFAULTS[each.name]}."
    elif each.default not in (None, "", ()):
        advice += f" Default: {each.kind.describe(each.default)}."
    return Annotated[value_type | None, option(metavar, help_ + advice)]


def _value_of(kind: kinds.Kind) -> tuple[Any, str, str]:
    """The type of a flag's value, its name in the help, and what the help adds about it."""
    match kind:
        case kinds.GroupList(most=most):
            return list[str], "NAME,…", f" Repeatable, up to {most}."
        case kinds.Names(most):
            return list[str], "NAME", f" Repeat it, or use commas; up to {most}."
        case kinds.Number():
            return (str, "SHARE", "") if is_share(kind) else (float, "NUMBER", "")
        case kinds.Duration(int(low), high) if low:
            return str, "DURATION", f" From {kind.describe(low)} to {kind.describe(high)}."
        case kinds.Duration():
            return str, "DURATION", ""
        case kinds.Choice(members):
            return str, "|".join(members), ""
        case kinds.PolicyChoice():
            return str, "NAME", ""
        case kinds.Text(metavar=metavar):
            return str, metavar, ""
    raise TypeError(f"no flag can give a {type(kind).__name__}")
