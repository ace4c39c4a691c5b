"""Checks that an argument can be sent at all. Whether it makes sense is the service's to say.

A selection, reward, track or cancel becomes an item: the fields of its request message. An item
is sure to encode, and small enough that it cannot spoil a batch.
"""

import math
import os
import re
import reprlib
import signal
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Real
from operator import attrgetter, index
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias
from urllib.parse import quote
from uuid import UUID

import grpc

from banditd._decisions import Decision, Outcome, Reason, Receipt, Selection
from banditd._errors import AccessDenied, BanditError, InvalidArgument, invalid
from banditd._experiments import Arm

# Only a reward has the key "reward", only a track "event", and only a cancel "if_given_once".
Item: TypeAlias = dict[str, Any]

IGNORED = Receipt(Outcome.IGNORED, "", 0, 0.0)
_FALLBACK = "fallback"  # in place of the id that the service would have given
_PULLS = (Reason.POLICY, Reason.UNIFORM)
_arguments_of = attrgetter(*(field.name for field in fields(Selection)))  # in `selection`'s order

# No name or id that the service accepts is longer, and a batch of such fits in one message.
_MAX_NAME_BYTES, _MAX_ID_BYTES = 512, 1024
_MAX_EXCLUDED_ARMS, _MAX_EXCLUDED_BYTES = 1000, 16_000
MAX_CONTEXT_BYTES, BYTES_PER_ATTRIBUTE = 16_000, 8  # the latter is protobuf's overhead
_MAX_TIMEOUT = 1e6
_PORT, _MAX_PORT = re.compile(r"(?!unix|vsock)(?:[^[]*|.*\]):([0-9]+)"), 65_535

DURATION_ADVICE = "a duration such as 30s, 90m, 2h or 7d, with one unit"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")


@dataclass(frozen=True, slots=True, repr=False)  # a repr would show the token
class Options:
    """A client's arguments."""

    targets: tuple[str, ...]
    token: str | Callable[[], str] | None
    credentials: grpc.ChannelCredentials | None
    timeout: float
    management_timeout: float
    buffer_size: int
    actor: str | None
    sticky_cache: timedelta

    def __post_init__(self) -> None:
        if not (self.token is None or isinstance(self.token, str) or callable(self.token)):
            raise wrong_type("token", "a string or a function", self.token)
        if not isinstance(self.credentials, grpc.ChannelCredentials | None):
            raise wrong_type("credentials", "grpc.ChannelCredentials", self.credentials)
        if not isinstance(self.buffer_size, int):
            raise wrong_type("buffer_size", "an integer", self.buffer_size)
        for option in ("timeout", "management_timeout", "buffer_size"):
            if getattr(self, option) <= 0:
                raise invalid(f"{option} must be above 0.")
        if not timedelta(0) <= self.sticky_cache <= timedelta(days=1):
            raise invalid("sticky_cache must be from 0, which is off, to 1 day.")

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers for one call, with the token as it is now. No error quotes the token."""
        if callable(token := self.token):
            try:
                token = token()
            except Exception as error:
                if is_from_signal(error):  # such as a job's time limit, which is not the token's
                    raise
                message = f"The token function raised {type(error).__name__}."
                raise AccessDenied(message, "TOKEN_INVALID") from error
        actor = (("banditd-actor", quote(self.actor)),) if self.actor else ()
        if not token:
            return actor
        if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
            raise AccessDenied("The token must be a string of printable ASCII.", "TOKEN_INVALID")
        return ("authorization", f"Bearer {token.strip()}"), *actor


def is_from_signal(error: Exception) -> bool:
    handlers = [getattr(signal.getsignal(one), "__code__", None) for one in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def parse_targets(target: str | Iterable[str]) -> tuple[str, ...]:
    targets: list[str] = []
    for entry in (
        [target] if isinstance(target, str) else listed("target", target, "text or a list")
    ):
        entry = text("target", entry).strip()
        # In these two of gRPC's schemes, commas belong to the one target.
        parts = [entry] if entry.startswith(("ipv4:", "ipv6:")) else entry.split(",")
        targets += filter(None, map(str.strip, parts))
    if not targets:
        raise invalid("target is empty. Give HOST:PORT, such as 'localhost:50051'.")
    for entry in targets:
        if entry.lower().startswith(("http://", "https://")):
            raise invalid("target must be HOST:PORT, without http:// or https://.")
        # gRPC would stop reading at a NUL, and take a port modulo 65,536.
        port = _PORT.fullmatch(entry)
        if not entry.isprintable() or (port and float(port[1]) > _MAX_PORT):
            raise invalid(f"target cannot be {reprlib.repr(entry)}. Give HOST:PORT.")
    return tuple(dict.fromkeys(targets))


def selection(
    experiment: object,
    unit: object,
    fallback: object,
    force_arm: object,
    request_id: object,
    exclude_arms: object,
    context: object,
    lookup_only: object = False,
) -> Item:
    item: Item = {"experiment": name("experiment", experiment)}
    if unit is not None:
        item["unit"] = _unit(unit)
    if force_arm is not None:
        item["force_arm"] = name("force_arm", force_arm)
    if request_id is not None:
        item["request_id"] = name("request_id", request_id)
    if exclude_arms is not None:
        item["exclude_arms"] = _excluded_arms(exclude_arms)
    if context is not None:
        item["context"] = _context(context, beside=item.get("exclude_arms", ()))
    if lookup_only is not False:
        item["lookup_only"] = flag("lookup_only", lookup_only)
    # Checked now, rather than in the outage that first needs it.
    if fallback is not None and not isinstance(fallback, (str, Arm)):
        raise wrong_type("fallback", "an arm's name or an Arm", fallback)
    return item


def decision_reward(
    decision: object, reward: object, experiment: str | None, metric: object, event_id: object
) -> Item | None:
    """None for a fallback, which has nothing to credit."""
    target, report = _target(decision, experiment), _report(reward, metric, event_id)
    return target and target | report


def unit_reward(
    experiment: object, unit: object, reward: object, metric: object, event_id: object
) -> Item:
    item: Item = {"experiment": name("experiment", experiment), "unit": _unit(unit)}
    item["request_id"] = own_id = new_request_id()  # by a retry, the unit may have another decision
    return item | _report(reward, metric, own_id if event_id is None else event_id)


def _report(reward: object, metric: object, event_id: object) -> Item:
    report: Item = {"reward": number("reward", reward), "event_id": _event_id(event_id)}
    if metric is not None:
        report["metric"] = name("metric", metric)
    return report


def track(unit: object, event: object, value: object, event_id: object) -> Item:
    return {
        "unit": identifier("unit", unit),
        "event": name("event", event),
        "value": number("value", value),
        "event_id": _event_id(event_id),
    }


def _event_id(given: object) -> str:
    """There always is one, since a retry must not add to a sum again."""
    return new_request_id() if given is None else identifier("event_id", given)


def subject_of(item: Item) -> str:
    """Its experiment or, for a track, its event: the items of one subject fail together."""
    return item.get("experiment") or f"event {item['event']}"


def cancel(
    decision: object, experiment: str | None, unit: object, request_id: object
) -> Item | None:
    """None for a fallback, which was no pull."""
    if sum(target is not None for target in (decision, unit, request_id)) != 1:
        raise invalid(
            "Give one of a decision, unit= and request_id=; the last two with experiment=."
        )
    if decision is not None:
        target = _target(decision, experiment)
        return target and target | {"if_given_once": False}
    experiment = name("experiment", experiment)
    if unit is not None:
        return {"experiment": experiment, "unit": _unit(unit), "if_given_once": False}
    return cancel_request(experiment, name("request_id", request_id))


def cancel_request(experiment: str, request_id: str) -> Item:
    return {"experiment": experiment, "request_id": request_id, "if_given_once": False}


def cancel_unseen(item: Item, result: object) -> Item | None:
    """The cancel for a decision whose caller gave up, unless somebody else may have seen it."""
    if type(result) is not Decision or result.reason not in _PULLS or "request_id" in item:
        return None
    return {"experiment": result.experiment, "decision_id": result.id, "if_given_once": True}


def listed_selection(one: object) -> tuple[Item | BanditError, str | Arm | None]:
    """One of `select_many`'s, with its fallback."""
    try:
        if isinstance(one, str):
            return {"experiment": name("experiment", one)}, None
        if not isinstance(one, Selection):
            raise wrong_type("A selection", "a Selection or an experiment's name", one)
        return selection(*_arguments_of(one)), one.fallback
    except InvalidArgument as error:
        return error, None


def listed_reward(one: object, metric: object, event_id: object) -> Item | Receipt | BanditError:
    """One of `report_many`'s."""
    try:
        match one:
            case (decision, reward):
                return decision_reward(decision, reward, None, metric, event_id) or IGNORED
            case (experiment, unit, reward):
                return unit_reward(experiment, unit, reward, metric, event_id)
    except InvalidArgument as error:
        return error
    return invalid("A reward must be (decision, reward) or (experiment, unit, reward).")


def fallback_decision(experiment: str, fallback: str | Arm, error: BanditError) -> Decision:
    arm = fallback if isinstance(fallback, Arm) else Arm(fallback)
    return Decision(
        experiment,
        arm.name,
        arm.payload,
        qualify(experiment, _FALLBACK),
        round=0,
        reason=Reason.FALLBACK,
        is_fallback=True,
        error=error.reason,
    )


def _target(decision: object, experiment: str | None) -> Item | None:
    """The experiment and the service's own id, from either form of id. None for a fallback."""
    if isinstance(decision, Decision):
        decision = decision.id
    elif not isinstance(decision, str):
        raise wrong_type("decision", "a Decision or its id", decision)
    named, tilde, wire_id = text("decision id", decision).rpartition("~")
    if not tilde:
        if experiment is None:
            raise invalid(
                "The decision id does not name its experiment. Pass `Decision.id` unchanged, "
                "or give the experiment as well."
            )
        named, wire_id = experiment, decision
    elif experiment is not None and name("experiment", experiment) != named:
        raise invalid(f"The decision is of experiment {named[:128]!r}, not {experiment!r}.")
    if wire_id == _FALLBACK:
        return None
    wire_id = name("decision id", wire_id, _MAX_ID_BYTES)
    return {"experiment": name("experiment", named), "decision_id": wire_id}


def new_request_id() -> str:
    """From the system's randomness, so that forked workers never repeat one another's."""
    return os.urandom(12).hex()


def qualify(experiment: str, wire_id: str) -> str:
    """The client's decision id names its experiment, so that it is enough for a reward.

    No experiment's name holds a "~".
    """
    return f"{experiment}~{wire_id}"


def wrong_type(field: str, expected: str, value: object) -> InvalidArgument:
    return invalid(f"{field} must be {expected}, not {type(value).__name__}.")


def text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(field, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(f"{field} holds a lone surrogate, which UTF-8 cannot carry.") from None
    return value


def name(field: str, value: object, limit: int = _MAX_NAME_BYTES) -> str:
    """A name or id. An empty one is refused, because the service would read it as absent."""
    if type(value) is str and value.isascii() and 0 < len(value) <= limit:
        return value
    if not 0 < (size := len((checked := text(field, value)).encode())) <= limit:
        raise invalid(f"{field} is too long, at {size:,} bytes." if size else f"{field} is empty.")
    return checked


def listed(field: str, values: Any, expected: str = "a list") -> Iterable[Any]:
    if not isinstance(values, str):
        with suppress(TypeError):
            return iter(values)  # type: ignore[no-any-return]
    raise wrong_type(field, expected, values)


def _excluded_arms(values: object) -> list[str]:
    names = [text("An excluded arm", one) for one in listed("exclude_arms", values)]
    if len(names) > _MAX_EXCLUDED_ARMS or len("".join(names).encode()) > _MAX_EXCLUDED_BYTES:
        raise invalid(
            f"exclude_arms is too long. Give at most {_MAX_EXCLUDED_ARMS:,} names, "
            f"of {_MAX_EXCLUDED_BYTES:,} bytes in all."
        )
    return names


def _context(given: object, beside: Sequence[str] = ()) -> dict[str, str]:
    """It shares its room in a batch with the excluded arms `beside` it."""
    if not isinstance(given, dict | Mapping):
        raise wrong_type("context", "a mapping from attribute to value", given)
    checked = {
        text("An attribute", attribute): context_value(attribute, value)
        for attribute, value in given.items()
    }
    texts = "".join((*checked, *checked.values(), *beside))
    if len(texts.encode()) + BYTES_PER_ATTRIBUTE * len(checked) > MAX_CONTEXT_BYTES:
        raise invalid(
            f"context is too long. Give at most {MAX_CONTEXT_BYTES:,} bytes, with any "
            "exclude_arms; only the attributes in segment_by are needed."
        )
    return checked


def context_value(attribute: str, value: object) -> str:
    """As text, and the same as over OFREP: 2, 2.0 and "2" are one value."""
    if type(value) is str and value.isascii():
        return value
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    field = f"context[{reprlib.repr(attribute)}]"
    if isinstance(value, str):
        return text(field, value)
    if isinstance(value, UUID | SupportsIndex):
        return identifier(field, value)
    if not isinstance(value, Real):
        raise wrong_type(field, "a string, a number, a bool, a UUID or None", value)
    real = number(field, value)
    return str(int(real) if real.is_integer() else real)


def _unit(value: object) -> str:
    if type(value) is str and value.isascii() and 0 < len(value) <= _MAX_ID_BYTES:
        return value
    if isinstance(value, str) and not value:
        raise invalid("unit is empty. To select without a unit, pass None.")
    return identifier("unit", value)


def identifier(field: str, value: Any) -> str:
    """As text: 42 and "42" are the same."""
    if isinstance(value, str):
        return name(field, value, _MAX_ID_BYTES)
    if isinstance(value, UUID):
        return str(value)
    if not isinstance(value, bool):
        with suppress(TypeError):
            if (integer := index(value)).bit_length() > 3 * _MAX_ID_BYTES:
                raise invalid(f"{field} has too many digits.")
            return str(integer)
    raise wrong_type(field, "a string, an integer or a UUID", value)


def number(field: str, value: object, expected: str = "a number") -> float:
    if not isinstance(value, (float, int, SupportsFloat)):
        raise wrong_type(field, expected, value)
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        raise invalid(f"{field} must be a number that fits a float.") from None


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(field, "True or False", value)
    return value


def parse_duration(text: str) -> timedelta | None:
    """As people type one, also on the command line and in files. None for any other text."""
    found = _DURATION.fullmatch("0s" if text == "0" else text.strip())
    return _span(float(found[1]) * _SECONDS[found[2]]) if found else None


def _span(seconds: float) -> timedelta | None:
    """None if it is too long, or so short that it would read as 0, which can mean off."""
    try:
        span = timedelta(seconds=seconds)
    except (OverflowError, ValueError):
        return None
    return span if span or not seconds else None


def duration(field: str, value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    expected = 'a timedelta, a number of seconds or text such as "1h"'
    # numpy's own spans would read as numbers, of their units.
    if type(value).__name__ in ("bool", "bool_", "timedelta64"):
        raise wrong_type(field, expected, value)
    if isinstance(value, str):
        read = parse_duration(value)
    else:
        read = _span(number(field, value, expected))
    if read is None:
        raise invalid(f"{field} cannot be {reprlib.repr(value)}. Use {DURATION_ADVICE}.")
    return read


def timeout(field: str, value: object) -> float:
    """Seconds. A budget that has run out is allowed, and gives DeadlineExceeded at once."""
    seconds = number(field, value, "a number of seconds")
    if math.isnan(seconds):
        raise invalid(f"{field} must be a number of seconds, not NaN.")
    return min(seconds, _MAX_TIMEOUT)
