"""What the owner is told of, in which words, and how each event comes to be told once.

Upkeep looks for news in each turn. Changes are numbered in the history. A *finding*, which is a
winner or a warning, is news when it appears, unless it ended less than a day before: evidence near
a threshold comes and goes.
"""

import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple

from banditd_service.app.audits import by_topic
from banditd_service.domain.audit import Audit, WarningKind
from banditd_service.domain.changes import ChangeKind, RecordedChange
from banditd_service.domain.errors import BanditError
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.history import Snapshot
from banditd_service.domain.limits import DAY_MS
from banditd_service.stats.audit.verdict import versus
from banditd_service.stats.wording import named, printable
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.definitions import read_changes
from banditd_service.store.outbox import Message, Outbox

_AT_ONCE, _FIELDS_TOLD, _LAST_TRIES = 20, 3, 5
_ARMS_TOLD = 3  # a warning on more arms than this is one finding

# Chats differ in how text is escaped, but none reads these wide forms as a mention or as markup.
_WIDE = str.maketrans("@#~*`<>&", "＠＃～＊｀＜＞＆")
# And none makes a link of an address that has zero-width spaces in it. Numbers and times have none.
_JOINT = re.compile(r"(?!(?<=\d)[.:]\d)[.:](?=\S)|(?<=\])\(")


class Notice(NamedTuple):
    type: str
    text: str


def findings_of(snapshot: Snapshot, audit: Audit) -> dict[str, Notice]:
    """By a stable key for each. Of a concluded experiment, only harm that everyone gets is news."""
    experiment, found = snapshot.experiment, {}
    name, is_running = experiment.name, experiment.state is State.RUNNING
    retiring = {harm.arm for harm in audit.harms if harm.calls_for_retiring}  # told as a change
    warnings = [
        (topic, each)
        for topic, each in by_topic(audit)
        if each.kind is WarningKind.HARMFUL_ARM or (is_running and each.holds_winner_back)
        if not (is_running and each.arm in retiring)
    ]
    arms = Counter(topic for topic, _ in warnings)
    for topic, each in reversed(warnings):
        arm, more = ("", ", and so for others") if arms[topic] > _ARMS_TOLD else (each.arm, "")
        text = f"In {name}, {_clause(each.happened)}; {_clause(each.step.text)}{more}."
        found[f"{topic} {arm} {experiment.state}"] = Notice("warning", text)
    if is_running and audit.winner:
        winner, text = audit.arms[experiment.arm_index[audit.winner]], named(audit.winner)
        text += ", the control" * (audit.winner == experiment.control)
        text += f", which {versus(winner, snapshot.is_binary())}" if winner.difference else ""
        text += f"; but {_clause(audit.step.text)}" * audit.step.doubts_winner
        found[f"winner {audit.winner}"] = Notice("winner", f"{name} has a winner: {text}.")
    return found


def _clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:-1]


def _describe(name: str, change: RecordedChange) -> str:
    fields, by = {each.name: each for each in change.fields}, f"by {change.actor}"
    if change.kind in (ChangeKind.ARM_ADDED, ChangeKind.ARM_RETIRED):
        status = change.fields[0]
        verb = "added" if change.kind is ChangeKind.ARM_ADDED else status.after
        return f"In {name}, the arm {named(status.name[len('arms[') : -1])} was {verb} {by}."
    if change.kind is ChangeKind.UPDATED:
        told = [
            f"{each.name} is now {named(each.after) if each.after else 'unset'}"
            + f" (was {named(each.before)})" * bool(each.before)
            for each in change.fields[:_FIELDS_TOLD]
        ]
        more = ", and more" * (len(fields) > _FIELDS_TOLD)
        return f"{name} was changed {by}: {', '.join(told)}{more}."
    verb = "resumed" if change.kind is ChangeKind.CONCLUDED else change.kind  # after a pause
    if winner := fields.get("winner"):
        verb = f"concluded on {named(winner.after)}" if winner.after else "reopened"
    return f"{name} was {verb} {by}."


@dataclass(frozen=True)
class _Told:
    created_ms: int = 0  # which tells the experiment from an earlier one of its name
    changes: int = 0  # the number of the latest
    findings: dict[str, int] = field(default_factory=dict)  # when each ended; 0 while it stands


async def tell_last_changes(outbox: Outbox, catalog: Catalog, name: str) -> None:
    """Before a deletion, which takes the history with it. It may race with a turn of upkeep."""
    for _ in range(_LAST_TRIES):
        if await (news := News(outbox, name)).read():
            await catalog.use(name, news.tell_changes)
        if not news.is_behind:
            return


class News:
    """Of one experiment, in one turn. What fails here must not hold up the rest of the turn, such
    as a guardrail, so it only leaves the news `is_behind`."""

    def __init__(self, outbox: Outbox, name: str) -> None:
        self.is_behind = False
        self._outbox, self._name = outbox, name
        self._since_ms, self._stored, self._told = 0, "", _Told()

    async def read(self) -> bool:
        """Says whether there is a webhook. It comes before the experiment is read, so that nothing
        is told on the strength of an older reading than another replica's."""
        with self._trying():
            self._since_ms, self._stored = await self._outbox.told(self._name)
        with suppress(ValueError, TypeError):
            self._told = _Told(**json.loads(self._stored))
        return bool(self._since_ms)

    async def tell_changes(self, stored: StoredExperiment) -> None:
        """Those from before there was a webhook are no news."""
        name = self._name
        with self._trying():
            await stored.confirm()  # or an earlier experiment of its name might pass for a later
            await self._follow(stored.experiment)
            while True:
                changes, numbers, _ = await read_changes(stored, _AT_ONCE, self._told.changes)
                if not changes:
                    return
                messages = (
                    self._message(number, Notice("change", _describe(name, each)), each.time_ms)
                    for number, each in zip(numbers, changes, strict=True)
                    if each.time_ms >= self._since_ms
                )
                await self._tell(replace(self._told, changes=numbers[-1]), messages)

    async def tell_findings(
        self, experiment: Experiment, findings: Mapping[str, Notice], now_ms: int
    ) -> None:
        with self._trying():
            await self._follow(experiment)
            ends_ms = {key: ended_ms or now_ms for key, ended_ms in self._told.findings.items()}
            known = {key: end_ms for key, end_ms in ends_ms.items() if end_ms > now_ms - DAY_MS}
            messages = (
                self._message((key, now_ms), notice, now_ms)
                for key, notice in findings.items()
                if key not in known
            )
            standing = dict.fromkeys(findings, 0)
            await self._tell(replace(self._told, findings=known | standing), messages)

    async def tell_deletion(self) -> None:
        notice = Notice("change", f"{self._name} was deleted.")
        await self._tell(_Told(), [self._message("deleted", notice, int(time.time() * 1000))])

    async def _follow(self, experiment: Experiment) -> None:
        if self._told.created_ms != experiment.create_time_ms:
            await self.tell_deletion()
            await self._tell(_Told(experiment.create_time_ms), ())

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except BanditError:
            self.is_behind = True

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
