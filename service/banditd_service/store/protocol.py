"""Every text format that passes between the service and the serving script.

Its twin is lua/modules/protocol.lua. Arms are numbered from 1 and times are in milliseconds.

    STAMP       TIME,NONCE                   names one script call
    DECISION    STAMP,ROUND,ARM,KIND[VALUES]   KIND is 1 if it was drawn uniformly, + 2 × GROUP
    CONTEXT     for each attribute of segment_by its value, percent-encoded, and a comma; a * is the
                value that the rest share
    VALUES      a / and, for each attribute, its value's number in two hex digits
    GROUP       0 without exclusions; see lua/modules/exclusions.lua
    MEASURE     0 for the reward, and a metric's number from 1
    ODDS        SHARE,ACTIVE_ARMS            all that a propensity needs besides its letter
    POSITION    ROUNDS-EVENTS                the decisions, and the other events, so far

Items, none of which needs escaping in JSON:

    -                   a selection for anyone
    @UNIT               a selection for a unit, by its keyed hash, or ? if it means "no id"
    !ARM                a selection that is forced
    ~UNIT:SET:ARM:ARMS  a selection without these ARMS, which have dots between them and SET as
                        their hash. UNIT may be empty, and ARM stands in where no pull is due
    &ITEM               one of these, which only looks its unit up
    =CONTEXT=ITEM       one of these selections, of an experiment with segments
    TARGET=REWARD       a reward; then =MEASURE if it is for lua/modules/reports.lua, and
                        =EVENT if it is summed and has one, by its keyed hash. A TARGET is
        #DECISION           a decision
        @UNIT               a unit's latest decision
        <AGE@UNIT           the same, unless it was made in the last AGE milliseconds
        +AGE@UNIT           the same, for an event that was tracked
        !ARM                an answer that was no pull
    TARGET              a cancel; then = if it is only for a decision that was given once
    ?REQUEST            a cancel for a request id, by its keyed hash
    @UNIT=@ALIAS        a link
    x                   an item that the service refused; it holds its place, and is its own answer

Answers, with a token for each item. They are remembered in `requests` under ANSWERS_VERSION. A
pull's token is also in the log, and so part of the storage format.

    STAMP,ROUNDS_BEFORE ODDS TOKEN…     to selections
        pARM  bARM  uARM    a pull: by the policy, by both it and the uniform draw, by the draw
        tARM  TARM          a pull of one of the arms among which the policy draws lots: by the
                            lot, by the uniform draw. Then *HOW_MANY, unless they are two
        PARM  UARM          a pull by a random policy, or by the draw beside one; no propensity
                            A pull goes on with ~CHANCE, its arm's in the draw, if weights differ;
                            with :GROUP:ARMS if it had exclusions; and then with any VALUES
        sDECISION           the unit's earlier decision
        fARM  hARM  cARM    no pull: forced, halted by a pause, concluded
        eARM                no pull: it stands in for an excluded arm
        o  oARM             no pull: not enrolled, and given the control; given a stand-in
    r TOKEN…                            to rewards, cancels or links
        RARM,OBSERVATIONS,MEAN    recorded; likewise D for duplicate, L for late, I for ignored
        I                         the unit has no decision
        m                         the decision has had too many reports
        C  K                      the decision is cancelled; it is kept
        J  M                      the ids are one person; they would be too many
        n                         a failover lost the decision
    reused                              to a job whose request id came before with other items

store/records.py says what each key holds. A reader of malformed text raises what `damage.reading`
expects.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import chain, filterfalse
from urllib import parse

from banditd_service.domain import checks, history, limits
from banditd_service.domain.errors import (
    BanditError,
    DecisionNotFound,
    InvalidField,
    NoArmLeft,
    TooManyAliases,
    TooManyReports,
    Unconcerned,
    quote,
)
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.memory import OTHER_NAME
from banditd_service.domain.rewards import Bounded
from banditd_service.domain.traffic import (
    Cancel,
    Cancellation,
    Decision,
    Link,
    Outcome,
    Reason,
    Receipt,
    Report,
    Result,
    Select,
    means_no_id,
)
from banditd_service.stats.model import priors_of
from banditd_service.store.ids import IdFields, Signer

SELECT, REWARD, CANCEL, LINK = "select", "reward", "cancel", "link"  # the kinds of job
ANYONE, REFUSED, REUSED = "-", "x", "reused"

_EVENT_LENGTH = 12  # of a keyed hash; 72 bits tell one decision's 1,000 events apart
_NO_PULL = {
    "f": Reason.FORCED,
    "h": Reason.PAUSED,
    "c": Reason.CONCLUDED,
    "e": Reason.EXCLUDED,
    "o": Reason.NOT_ENROLLED,
}
_OUTCOMES = {"R": Outcome.RECORDED, "D": Outcome.DUPLICATE, "L": Outcome.LATE, "I": Outcome.IGNORED}
_ONE_LETTER: dict[str, Receipt | Cancellation | bool | None] = {
    "I": Receipt(Outcome.IGNORED, "", 0, 0.0),
    "C": Cancellation(cancelled=True),
    "K": Cancellation(cancelled=False),
    "J": True,
    REFUSED: None,
}
_FAILURES: dict[str, tuple[type[BanditError], str]] = {
    "n": (
        DecisionNotFound,
        "decision_id names a decision that Redis lost in a failover or restore; drop its reward",
    ),
    "m": (
        TooManyReports,
        f"the decision has had {limits.MAX_REPORTS_PER_DECISION:,} reports, which is "
        "all that one takes; add them up before you send them",
    ),
    "M": (
        TooManyAliases,
        f"the person would have over {limits.MAX_IDS_PER_PERSON:,} ids; "
        "check that neither id is shared by many people",
    ),
}


def settings(experiment: Experiment) -> dict[str, object]:
    """What the serving modules find in `experiment.settings`. Every call parses it, so what is
    false or unused is left out."""
    rewards, state = experiment.rewards, experiment.state
    values: dict[str, object] = {
        "arms": len(experiment.arms),
        "default": rewards.default,
        "offset": rewards.offset,
        "scale": rewards.scale,
        "is_bounded": isinstance(rewards, Bounded),
        "parameters": experiment.parameters,
        "share": experiment.uniform_share,
        "odds": f"{_number(experiment.uniform_share)},{len(experiment.active_arms)}",
        "window": experiment.reward_window_ms,
        "unit_ttl": experiment.unit_ttl_ms,
        "stretch": len(experiment.arm_changes),
        "widest": history.widest_unsettled_ms(experiment),
        "groups": history.group_budget(experiment),
        "group_lease": max(history.widest_unsettled_ms(experiment), history.LONGEST_PERIOD_MS),
    }
    if state is State.PAUSED:
        values["halted"] = f"h{experiment.control_index + 1}"
    elif state is not State.RUNNING:
        values["halted"] = f"c{experiment.arm_index[experiment.winner] + 1}"
    if len(experiment.active_arms) < len(experiment.arms):
        values["has_retired"] = True
    if experiment.traffic_share < 1:
        values["traffic_share"] = experiment.traffic_share
    if experiment.uniform_share and experiment.has_weights:
        values["weights"] = [arm.weight for arm in experiment.arms]
    if experiment.remembers_reports or experiment.clip:
        values["measures"] = [
            {name: getattr(each, name) for name in ("is_sum", "ignore_missing", "per_reward")}
            | {name: getattr(each.rewards, name) for name in ("low", "high", "default")}
            | ({"is_tracked": True} if each.event else {})
            for each in experiment.measures
        ]
    if any(each.event for each in experiment.measures):
        values["listens"] = True
    flags = "ignore_missing", "fades", "needs_spread"
    values |= {name: True for name in flags if getattr(experiment, name)}
    if experiment.segment_by:
        values["attributes"] = len(experiment.segment_by)
        values |= {"slot": history.slot_ms(experiment), "ripe": history.ripe_ms(experiment)}
    if experiment.has_priors:
        pulls, means = priors_of(experiment)
        values["priors"] = {"pulls": pulls.tolist(), "means": means.tolist()}
    return values


def select_item(experiment: Experiment, signer: Signer, select: Select) -> str:
    if select.lookup_only and not select.unit:
        raise InvalidField("lookup_only is set and unit is empty; name the unit to look up")
    item = _selection(experiment, signer, select)
    if select.lookup_only:
        item = f"&{item}"
    if not experiment.segment_by:
        return item
    return f"={_context(experiment.segment_by, _values(experiment, select))}={item}"


def _values(experiment: Experiment, select: Select) -> tuple[str, ...]:
    context = select.context or {}
    return tuple([context.get(attribute, "") for attribute in experiment.segment_by])


@lru_cache(maxsize=1024)
def _context(attributes: tuple[str, ...], values: tuple[str, ...]) -> str:
    for attribute, value in zip(attributes, values, strict=True):
        checks.check_size(f"context[{quote(attribute)}]", value, limits.MAX_VALUE_BYTES)
    return "".join(f"{'*' if each == OTHER_NAME else parse.quote(each, '')}," for each in values)


def _selection(experiment: Experiment, signer: Signer, select: Select) -> str:
    item = _unit_item(signer, select.unit) if select.unit else ANYONE
    excluded = experiment.find_excluded(select.exclude_arms) if select.exclude_arms else None
    if select.force_arm:
        return f"!{experiment.find_active_arm('force_arm', select.force_arm) + 1}"
    if not excluded:
        return item
    in_turn = chain([experiment.control_index], experiment.active_arms)
    stand_in = next(filterfalse(excluded.__contains__, in_turn), None)
    if stand_in is None:
        raise NoArmLeft("exclude_arms has every active arm; leave one in, or show your own default")
    listed = ".".join(str(arm + 1) for arm in sorted(excluded))
    its_set = int.from_bytes(blake2b(listed.encode(), digest_size=6).digest())
    return f"~{item[1:]}:{its_set}:{stand_in + 1}:{listed}"


def reward_item(experiment: Experiment, signer: Signer, report: Report) -> str:
    reward, event_id = report.reward, report.event_id
    if report.event is not None and not any(
        (each.event, each.metric) == (report.event, report.metric) for each in experiment.measures
    ):
        raise Unconcerned
    number = experiment.find_measure(report.metric) if report.metric else 0
    measure = experiment.measures[number]
    rewards, for_reports = measure.rewards, ""  # the suffix that sends it to reports.lua
    if reward is None:
        raise InvalidField("reward is missing; send a number, also when it is 0")
    if not rewards.low <= reward <= rewards.high:
        measure.check(reward)
        for_reports = f"={number}"
    if len(event_id) * 4 > limits.MAX_EVENT_ID_BYTES:  # a character has at most 4 bytes
        checks.check_size("event_id", event_id, limits.MAX_EVENT_ID_BYTES)
    if measure.is_sum and event_id:
        for_reports = f"={number}={signer.digest(f'{number}:{event_id}')[:_EVENT_LENGTH]}"
    elif measure.is_sum or number or experiment.counts_earners:
        for_reports = f"={number}"
    if not (report.unit or report.decision_id):
        raise InvalidField("decision_id and unit are both empty; send one of them")
    item = f"{_target(experiment, signer, report)}={_number(reward)}{for_reports}"
    if not (report.age_ms or report.event):
        return item
    checks.check_age(report.age_ms)
    return f"{'+' if report.event else '<'}{int(report.age_ms)}{item}" if report.unit else item


def cancel_item(experiment: Experiment, signer: Signer, cancel: Cancel) -> str:
    if cancel.of_request:
        checks.check_size("request_id", cancel.of_request, limits.MAX_REQUEST_ID_BYTES)
        return "?" + signer.digest(cancel.of_request)
    if not (cancel.unit or cancel.decision_id):
        raise InvalidField("decision_id, unit and request_id are all empty; send one of them")
    return _target(experiment, signer, cancel) + "=" * cancel.if_given_once


def link_item(experiment: Experiment, signer: Signer, link: Link) -> str:
    if link.unless_concluded and experiment.winner:
        raise Unconcerned
    return f"{_unit_item(signer, link.unit)}={_unit_item(signer, link.alias)}"


def _target(experiment: Experiment, signer: Signer, item: Report | Cancel) -> str:
    if item.unit:
        return _unit_item(signer, item.unit)
    # The Python client's ids start with "<experiment>~", so that they stand alone.
    owner, tilde, bare_id = item.decision_id.rpartition("~")
    fields = signer.read(bare_id)
    if fields is None or (tilde and owner != experiment.name):
        raise DecisionNotFound(
            f"decision_id is {quote(item.decision_id)}, which this experiment did not issue; "
            "send an id from one of its selections, unchanged"
        )
    time_ms, nonce, round_, arm, kind = fields[:5]
    values = "/" + fields[5][: len(experiment.segment_by)].hex() if len(fields) > 5 else ""
    return f"#{time_ms},{nonce},{round_},{arm},{kind}{values}" if round_ else f"!{arm}"


def fingerprint(experiment: Experiment, signer: Signer, item: Report | Select) -> str:
    """Tells an item that is sent again from another one under the same request id."""
    if isinstance(item, Report):
        text = f"r{item.reward}:{len(item.unit)}:{item.unit}{item.decision_id}"
        if item.metric or experiment.measures[0].is_sum:
            text = json.dumps([text, item.metric, item.event_id])
        return signer.digest(text)
    text = f"{'l' if item.lookup_only else 's'}{len(item.unit)}:{item.unit}{item.force_arm}"
    if experiment.segment_by:
        text = json.dumps([text, *_values(experiment, item)])
    if item.exclude_arms or experiment.segment_by:
        return signer.digest(json.dumps([text, *sorted(set(item.exclude_arms))]))
    return signer.digest(text) if item.unit or item.force_arm else "-"


def _unit_item(signer: Signer, unit: str) -> str:
    if len(unit) * 4 > limits.MAX_UNIT_BYTES:
        checks.check_size("unit", unit, limits.MAX_UNIT_BYTES)
    return "@?" if means_no_id(unit) else "@" + signer.digest(unit)


@lru_cache(maxsize=256)
def _number(value: float) -> str:
    """The shortest text that reads back as the same number."""
    return str(int(value)) if value % 1 == 0 else repr(value)


def read_decisions(experiment: Experiment, signer: Signer, answer: str) -> list[Decision | None]:
    """None stands for a refused item."""
    header, odds, *tokens = answer.split(" ")
    values: list[bytes] = []
    if experiment.segment_by:
        values = [bytes.fromhex(token.partition("/")[2]) for token in tokens if token != REFUSED]
        tokens = [token.partition("/")[0] for token in tokens]
    time_ms, nonce, round_ = map(int, header.split(","))
    arms, read = experiment.arms, read_pull if ":" in answer else _read_pull
    control = experiment.control_index + 1
    decisions: list[Decision | None] = []
    unsigned: list[IdFields] = []
    for token in tokens:
        if (letter := token[0]) in "pbutTPU":
            arm, kind, reason, propensity = read(token, odds)
            round_ += 1
            unsigned.append((time_ms, nonce, round_, arm, kind))
            decisions.append(Decision(arms[arm - 1], "", round_, reason, propensity))
        elif letter == "s":
            its_time, its_nonce, its_round, arm, kind = map(int, token[1:].split(","))
            unsigned.append((its_time, its_nonce, its_round, arm, kind))
            decisions.append(Decision(arms[arm - 1], "", its_round, Reason.STICKY, None))
        elif letter == REFUSED:
            decisions.append(None)
        else:
            unsigned.append((time_ms, nonce, 0, arm := int(token[1:] or control), 0))
            decisions.append(Decision(arms[arm - 1], "", 0, _NO_PULL[letter], None))
    if values:
        unsigned = [(*fields[:5], own) for fields, own in zip(unsigned, values, strict=True)]
    ids = signer.issue(unsigned, with_values=bool(values))
    for decision, id_ in zip(filter(None, decisions), ids, strict=True):
        decision.id = id_
    return decisions


def read_pull(token: str, odds: str) -> tuple[int, int, Reason, float | None]:
    """The arm, the decision's kind, the reason and the propensity."""
    if ":" not in token:
        return _read_pull(token, odds)
    pull, group, excluded = token.split(":")
    return _read_pull(pull, odds, int(group), excluded.count(".") + 1)


@lru_cache(maxsize=4096)
def _read_pull(
    pull: str, odds: str, group: int = 0, excluded: int = 0
) -> tuple[int, int, Reason, float | None]:
    share, active = odds.split(",")
    pull, _, chance = pull.partition("~")
    by_chance = float(share) * float(chance) if chance else float(share) / (int(active) - excluded)
    by_either = by_chance + (1 - float(share))
    arm, _, among = pull[1:].partition("*")
    by_lot = by_chance + (1 - float(share)) / int(among or 2)
    letters: dict[str, tuple[Reason, float | None]] = {
        "p": (Reason.POLICY, by_either),
        "b": (Reason.UNIFORM, by_either),
        "u": (Reason.UNIFORM, by_chance),
        "t": (Reason.POLICY, by_lot),
        "T": (Reason.UNIFORM, by_lot),
        "P": (Reason.POLICY, None),
        "U": (Reason.UNIFORM, None),
    }
    reason, propensity = letters[pull[0]]
    return int(arm), (reason is Reason.UNIFORM) + 2 * group, reason, propensity


def read_receipts(experiment: Experiment, answer: str) -> Sequence[Result | None]:
    """Of rewards, of cancels or of links. None stands for a refused item."""
    arms = experiment.arms
    receipts: list[Result | None] = []
    for token in answer.split(" ")[1:]:
        if len(token) > 1:
            arm, observations, mean = token[1:].split(",")
            name = arms[int(arm) - 1].name
            receipts.append(Receipt(_OUTCOMES[token[0]], name, int(observations), float(mean)))
        elif token in _FAILURES:
            error, message = _FAILURES[token]
            receipts.append(error(message))
        else:
            receipts.append(_ONE_LETTER[token])
    return receipts
