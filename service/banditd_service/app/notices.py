"""What the owner is told of, in which words, and how each event comes to be told once.

Upkeep looks for news in each turn. Changes are numbered in the history. A *finding*, which is a
winner or a warning, is news when it appears, unless it ended less than a day before: evidence near
a threshold comes and goes.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple, Self

from banditd_service.app.audits import by_topic
from banditd_service.domain.audit import Audit, WarningKind
from banditd_service.domain.changes import FieldChange, RecordedChange
from banditd_service.domain.events import ChangeKind
from banditd_service.domain.experiment import State
from banditd_service.domain.history import Snapshot
from banditd_service.domain.limits import DAY_MS
from banditd_service.stats.audit.verdict import versus
from banditd_service.stats.wording import named, printable
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.definitions import read_changes
from banditd_service.store.outbox import Message, Outbox

_CHANGES_AT_ONCE, _FIELDS_TOLD = 20, 3

# Chats differ in how text is escaped, but none reads these wide forms as a mention or as markup.
_WIDE = str.maketrans("@#~*`<>&", "＠＃～＊｀＜＞＆")
# And none makes a link of an address that has zero-width spaces in it. Numbers and times have none.
_JOINT = re.compile(r"(?!(?<=\d)[.:]\d)[.:](?=\S)|(?<=\])\(")


class Notice(NamedTuple):
    type: str
    text: str


def findings_of(snapshot: Snapshot, audit: Audit) -> dict[str, Notice]:
    """By what tells each apart. Of a concluded experiment, only harm that everyone gets is news."""
    experiment, found = snapshot.experiment, {}
    name, is_running = experiment.name, experiment.state is State.RUNNING
    for topic, each in by_topic(audit):
        if each.kind is WarningKind.HARMFUL_ARM or (is_running and each.holds_winner_back):
            step = each.step.text[0].lower() + each.step.text[1:]
            text = f"In {name}, {each.happened[0].lower()}{each.happened[1:-1]}; {step}"
            found[f"{topic} {each.arm} {experiment.state}"] = Notice("warning", text)
    if is_running and audit.winner:
        arm = audit.arms[experiment.arm_index[audit.winner]]
        how = f", which {versus(arm, snapshot.is_binary())}" if arm.difference else ""
        how = ", the control" if arm.name == experiment.control else how
        found[f"winner {arm.name}"] = Notice(
            "winner", f"{name} has a winner: {named(arm.name)}{how}."
        )
    return found


@dataclass(frozen=True)
class _Told:
    created_ms: int = 0  # which tells the experiment from an earlier one of its name
    changes: int = 0  # the number of the latest
    findings: dict[str, int] = field(default_factory=dict)  # when each ended; 0 while it stands


class News:
    """Of one experiment, in one turn. It is opened before the experiment is read, so that nothing
    is told on the strength of an older reading than another replica's."""

    def __init__(self, outbox: Outbox, name: str, since_ms: int, stored: str) -> None:
        self._outbox, self._name, self._since_ms, self._stored = outbox, name, since_ms, stored
        self._told = _Told()
        with suppress(ValueError, TypeError):
            self._told = _Told(**json.loads(stored))

    @classmethod
    async def open(cls, outbox: Outbox, name: str, since_ms: int) -> Self:
        """Changes from before there was a webhook are no news."""
        return cls(outbox, name, since_ms, await outbox.told(name))

    async def tell_changes(self, stored: StoredExperiment) -> None:
        if self._told.created_ms != (created_ms := stored.experiment.create_time_ms):
            await self.tell_deletion()
            await self._tell(_Told(created_ms), ())
        while True:
            changes, numbers, _ = await read_changes(stored, _CHANGES_AT_ONCE, self._told.changes)
            if not changes:
                return
            messages = (
                self._message(number, Notice("change", self._describe(change)), change.time_ms)
                for number, change in zip(numbers, changes, strict=True)
                if change.time_ms >= self._since_ms
            )
            await self._tell(replace(self._told, changes=numbers[-1]), messages)

    async def tell_findings(self, findings: Mapping[str, Notice], now_ms: int) -> None:
        known = {
            key: ended_ms or now_ms
            for key, ended_ms in self._told.findings.items()
            if (ended_ms or now_ms) > now_ms - DAY_MS
        }
        messages = (
            self._message((key, now_ms), notice, now_ms)
            for key, notice in findings.items()
            if key not in known
        )
        await self._tell(replace(self._told, findings=known | dict.fromkeys(findings, 0)), messages)

    async def tell_deletion(self) -> None:
        notice = Notice("change", f"{self._name} was deleted.")
        await self._tell(_Told(), [self._message("deleted", notice, int(time.time() * 1000))])

    async def _tell(self, told: _Told, messages: Iterable[Message]) -> None:
        if told != self._told:
            text = json.dumps(asdict(told)) if told.created_ms else ""
            await self._outbox.tell(self._name, self._stored, text, list(messages))
            self._told, self._stored = told, text

    def _message(self, event: object, notice: Notice, time_ms: int) -> Message:
        id_ = sha256(repr((self._name, self._told.created_ms, event)).encode()).hexdigest()
        body = {
            "type": notice.type,
            "experiment": self._name,
            "time": datetime.fromtimestamp(time_ms // 1000, UTC).isoformat(),
            "text": _JOINT.sub("\u200b\\g<0>\u200b", printable(notice.text).translate(_WIDE)),
        }
        return Message(f"msg_{id_[:32]}", json.dumps(body))

    def _describe(self, change: RecordedChange) -> str:
        verb, fields = str(change.kind), ""
        if change.kind is ChangeKind.CONCLUDED:
            verb += "".join(f" on {named(f.after)}" for f in change.fields if f.name == "winner")
        elif change.kind not in (ChangeKind.CREATED, ChangeKind.PAUSED, ChangeKind.RESUMED):
            verb, fields = "changed", f": {', '.join(_describe_fields(change.fields))}"
        return f"{self._name} was {verb} by {change.actor}{fields}."


def _describe_fields(fields: tuple[FieldChange, ...]) -> Iterator[str]:
    for each in fields[:_FIELDS_TOLD]:
        was = f" (was {named(each.before)})" if each.before else ""
        yield f"{each.name} is now {named(each.after) if each.after else 'unset'}{was}"
    if len(fields) > _FIELDS_TOLD:
        yield "and more"
