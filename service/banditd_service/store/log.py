"""Reading the log. records.py says how it is stored.

A page is fetched as text, and decoded by a job that can run in another process.

A cursor is an event's position and its time, because after a failover another event may have the
same position.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from banditd_service.domain.errors import CursorExpired, InvalidField, quote
from banditd_service.domain.experiment import Arm, Experiment
from banditd_service.stats import handover
from banditd_service.stats.policies import POLICIES
from banditd_service.store import codec, records
from banditd_service.store.catalog import Catalog, StoredExperiment, start_task
from banditd_service.store.damage import reading
from banditd_service.store.ids import Signer
from banditd_service.store.lua import script
from banditd_service.store.model import Values, read_memory
from banditd_service.store.protocol import read_pull
from banditd_service.store.records import Position

_PAGE_BYTES = 48_000  # of stored text, which Redis reads in at most about 2 ms
_SMALL_BYTES = 600  # which decode in under a millisecond
_CURSOR = re.compile("[0-9a-f]{8}-([0-9]{1,18}-[0-9]{1,18})-[0-9]{1,18}")

Template = dict[str, Any]  # the fields of a LogEvent that many events may share


class Page(NamedTuple):
    """Consecutive events, with the fields of LogColumns in the proto file."""

    templates: list[Template]
    template_indexes: Sequence[int] = ()
    cursors: Sequence[str] = ()
    times_ms: Sequence[int] = ()
    rounds: Sequence[int] = ()
    values: Sequence[float] = ()
    decision_ids: Sequence[str] = ()

    def part(self, events: slice) -> "Page":
        """These events, and only the templates that they use."""
        indexes = self.template_indexes[events]
        used = {old: new for new, old in enumerate(dict.fromkeys(indexes))}
        templates, own = [self.templates[old] for old in used], (each[events] for each in self[2:])
        return Page._make([templates, [used[old] for old in indexes], *own])


class Undecoded(NamedTuple):
    decode: Callable[[], Page]  # can be pickled
    is_large: bool


async def read_log(catalog: Catalog, name: str, after: str) -> AsyncGenerator[Undecoded, None]:
    """The checkpoint unless there is a cursor, the events as of now, and the totals."""
    (checkpoint, start), (totals, end) = await catalog.use(name, _fetch_ends)
    if not after:
        yield checkpoint

    def fetch(cursor: str) -> asyncio.Task[tuple[Undecoded, str]]:
        return start_task(catalog.use(name, partial(_fetch_page, after=cursor, last=end)))

    cursor = after or start
    fetching = fetch(cursor) if cursor != end else None
    try:
        while fetching:
            previous, (page, cursor) = cursor, await fetching
            # Redis reads the next page while this one is decoded. A damaged log may end early.
            fetching = fetch(cursor) if cursor not in (end, previous) else None
            yield page
    finally:
        if fetching:
            fetching.cancel()
    yield totals


async def _fetch_ends(stored: StoredExperiment) -> list[tuple[Undecoded, str]]:
    """The checkpoint and the totals, at one instant, each with its cursor."""
    args = ("ends", len(stored.experiment.arms))
    now_ms, start, end, values, origin = await stored.run(script("read"), args)
    if "\n" not in end:  # no change of policy and no memory, so the definition describes it
        origin = ""
    decoder, ends = _Decoder.of(stored, values), []
    for kind, text, time_ms in ("checkpoint", start, None), ("totals", end, now_ms):
        with stored.reading("checkpoints"):
            cursor = decoder.cursor_of_mark(text)
        decode = partial(decoder.counts, kind, text, origin, time_ms)
        is_large = _is_large(text + origin.partition("\n")[2], values)
        ends.append((Undecoded(decode, is_large), cursor))
    return ends


async def _fetch_page(stored: StoredExperiment, after: str, last: str) -> tuple[Undecoded, str]:
    """Some of the events between two cursors, and the cursor that they reach."""
    position = _position_of(after)
    args = ("entries", str(position), str(_position_of(last)), _PAGE_BYTES)
    start, text, values = await stored.run(script("read"), args)
    decoder, reached = _Decoder.of(stored, values), after
    with stored.reading("meta"):
        is_at_start = after == decoder.cursor_of_mark(start)
        if not is_at_start and position <= records.read_mark(start)[1]:
            raise _expired(after)
    if text:
        with stored.reading("log"):
            *_, its_position, entry = text.rsplit("\n", 2)
            reached = decoder.cursor(its_position, int(re.split("[ ,]", entry, maxsplit=2)[1]))
    decode = partial(decoder.events, text, after, is_at_start)
    return Undecoded(decode, _is_large(text, values)), reached


def _is_large(text: str, values: list[str]) -> bool:
    return len(text) + sum(map(len, values)) > _SMALL_BYTES


def _position_of(cursor: str) -> Position:
    if found := _CURSOR.fullmatch(cursor):
        return Position.read(found[1])
    raise InvalidField(f"after is {quote(cursor)}; pass an event's cursor, unchanged")


def _expired(cursor: str) -> CursorExpired:
    return CursorExpired(
        f"the log does not hold the cursor {quote(cursor)}: it was trimmed, lost in a failover, or "
        "is another experiment's; export again from the start"
    )


@dataclass(frozen=True, slots=True)
class _Decoder:
    """What decoding needs of an experiment. Thousands of whole arms would be slow to pickle."""

    settings: Experiment  # without its arms
    arms: list[str]
    signer: Signer
    stored_values: list[str]

    @classmethod
    def of(cls, stored: StoredExperiment, values: list[str]) -> "_Decoder":
        settings = replace(stored.experiment, arms=(), arm_changes=())
        return cls(settings, [arm.name for arm in stored.experiment.arms], stored.signer, values)

    def cursor(self, position: Position | str, time_ms: int) -> str:
        return f"{self.signer.incarnation}-{position}-{time_ms}"

    def cursor_of_mark(self, text: str) -> str:
        time_ms, position, _ = records.read_mark(text)
        return self.cursor(position, time_ms)

    def counts(self, kind: str, text: str, origin: str, time_ms: int | None) -> Page:
        """A stored checkpoint as an event of this kind, at its own time unless one is given. One
        with no steering has that of the `origin`, if that is given."""
        experiment = replace(self.settings, arms=tuple(map(Arm, self.arms)))
        values = self._values()
        with reading(experiment.name, "checkpoints"):
            marked_ms, position, state = records.read_mark(text)
            counts, extras, steering, of_model = records.split_checkpoint(state)
            arms = _arm_counts(experiment, counts, extras)
            model = json.loads(steering or "{}")
            if origin and not model:
                first = codec.decode_origin(experiment.name, *origin.split("\n", 1))
                model = handover.steering_of(first)
            if model and (steered := handover.steered(experiment, model)).has_memory:
                words = of_model.split()
                rows = dict(zip(words[::2], words[1::2], strict=True))
                learnt = read_memory(steered, rows, marked_ms)
                model = model | handover.packed(learnt, values.by_number) | {"time_ms": marked_ms}
        fields = {
            "rounds": position.rounds,
            "arms": arms,
            "model": handover.write(model) if model else "",
        }
        cursor = self.cursor(position, marked_ms)
        return Page([{kind: fields}], [0], [cursor], [time_ms or marked_ms], [0], [0], [""])

    def events(self, text: str, after: str, is_at_start: bool) -> Page:
        """The events of these entries that follow a cursor, which only the log's start may lack."""
        values = self._values()
        with reading(self.settings.name, "log"):
            page = self._entries(text.split("\n"), values) if text else Page([])
        if after in page.cursors:
            return page.part(slice(page.cursors.index(after) + 1, None))
        if not is_at_start:
            raise _expired(after)
        return page

    def _values(self) -> Values:
        with reading(self.settings.name, "values"):
            return Values(self.settings, self.stored_values)

    def _entries(self, lines: list[str], values: Values) -> Page:
        """A log repeats few tokens many times, so each distinct one is parsed once."""
        templates: list[Template] = []
        events: list[tuple[int, str, int, int, float]] = []  # the next five fields of a Page
        decided: list[Any] = []  # the fields of each decision's id

        def add(template: Template) -> int:
            templates.append(template)
            return len(templates) - 1

        @cache
        def pull(token: str, odds: str) -> tuple[int, tuple[Any, ...]]:
            template, for_id = self._decision(token, odds, values)
            return add(template), for_id

        @cache
        def later_template(kind: str, arm: str, details: str, origin: str) -> int:
            return add(self._later_event(kind, arm, details, origin, values))

        @cache
        def later_event(kind: str, token: str) -> tuple[int, float]:
            """For a token without its round."""
            event, _, origin = token.partition("@")
            arm, _, report = event.partition(",")
            worth, has_details, _ = report.partition(",")
            index = later_template(kind, arm, has_details and report, origin)
            return index, float(worth) if kind == "r" else 0.0

        prefix = self.signer.incarnation
        for position, entry in zip(lines[::2], lines[1::2], strict=True):
            last_round, last_event = position.split("-")
            kind, time, rest = entry.split(" ", 2)
            if kind == "d":
                time, nonce = time.split(",")
                odds, *tokens = rest.split(" ")
                time_ms, its_nonce, round_ = int(time), int(nonce), int(last_round) - len(tokens)
                for token in tokens:
                    round_ += 1
                    index, for_id = pull(token, odds)
                    decided.append((time_ms, its_nonce, round_, *for_id))
                    cursor = f"{prefix}-{round_}-{last_event}-{time}"
                    events.append((index, cursor, time_ms, round_, 0.0))
            elif kind in ("r", "x"):
                tokens = rest.split(" ")
                time_ms, event = int(time), int(last_event) - len(tokens)
                for token in tokens:
                    event += 1
                    its_round, _, token = token.partition(",")
                    index, worth = later_event(kind, token)
                    cursor = f"{prefix}-{last_round}-{event}-{time}"
                    events.append((index, cursor, time_ms, int(its_round), worth))
            elif kind == "c":
                cursor = self.cursor(position, int(time))
                events.append((add(_change(self.settings, rest)), cursor, int(time), 0, 0.0))
            else:
                raise ValueError(kind)
        issued = iter(self.signer.issue(decided, with_values=bool(self.settings.segment_by)))
        is_decision = ["decision" in template for template in templates]
        ids = [next(issued) if is_decision[event[0]] else "" for event in events]
        page = Page._make([templates, *zip(*events, strict=True), ids])
        for extreme in min, max:
            codec.milliseconds(extreme(page.times_ms))
            codec.whole(extreme(page.rounds))
        return page

    def _decision(self, token: str, odds: str, values: Values) -> tuple[Template, tuple[Any, ...]]:
        """Its template, and the fields of its id that follow the round."""
        pull, _, digits = token.partition("/")
        arm, kind, reason, propensity = read_pull(pull, odds)
        numbers = bytes.fromhex(digits)
        excluded = pull.rpartition(":")[2].split(".") if ":" in pull else ()
        decision = {
            "arm": self.arms[arm - 1],
            "reason": f"REASON_{reason.name}",
            "propensity": propensity,
            "exclude_arms": [self.arms[int(each) - 1] for each in excluded],
            "context": values.context(numbers),
        }
        return {"decision": decision}, (arm, kind, numbers) if numbers else (arm, kind)

    def _later_event(
        self, kind: str, arm: str, details: str, origin: str, values: Values
    ) -> Template:
        """The template of a reward, a metric or a cancel."""
        fields: Template = {"arm": self.arms[int(arm) - 1]}
        if details:
            worth, number, sent, earlier, event_hash = details.split(",")
            measure = self.settings.measures[int(number)]
            if measure.is_sum or earlier or float(sent) != float(worth):
                fields["report"] = {
                    "value": float(sent),
                    "earlier_sum": float(earlier) if earlier else None,
                    "event_hash": event_hash,
                }
            if measure.metric:
                return {"metric": fields | {"metric": measure.metric}}
        if origin:
            time_ms, _, digits = origin.partition("/")
            seconds, ms = divmod(codec.milliseconds(time_ms), 1000)
            fields["decision_time"] = {"seconds": seconds, "nanos": ms * 1_000_000}
            fields["context"] = values.context(bytes.fromhex(digits))
        return {"reward" if kind == "r" else "cancel": fields}


def _change(settings: Experiment, text: str) -> Template:
    change = codec.decode_change(text)
    if change.model:  # which is opaque to a reader, so its damage must show here
        codec.known(POLICIES.__getitem__, (steering := json.loads(change.model))["policy"])
        handover.steered(settings, steering)
        float(steering["noise"] or 0)
    kind = f"CHANGE_KIND_{change.kind.name}"
    return {"change": {"kind": kind, "arm": change.arm, "note": change.note, "model": change.model}}


def _arm_counts(experiment: Experiment, counts: str, stored_extras: str) -> list[Template]:
    """For the arms that a checkpoint has, which may be older than the latest ones."""
    extras, arms = records.read_extras(experiment, stored_extras), []
    for arm, (active, pulls, reports, total) in enumerate(records.read_counts(counts).tolist()):
        metrics = [
            {
                "name": metric.name,
                "observations": int(extras.observations[place, arm]),
                "sum": extras.sums[place, arm],
                "clipped": extras.clipped[place + 1, arm],
            }
            for place, metric in enumerate(experiment.metrics)
            if extras.observations[place, arm]
        ]
        arms.append(
            {
                "name": experiment.arms[arm].name,
                "retired": not active,
                "pulls": int(pulls),
                "observations": int(reports),
                "reward_sum": total,
                "cancelled": extras.cancelled[arm],
                "clipped": extras.clipped[0, arm],
                "metrics": metrics,
            }
        )
    return arms
