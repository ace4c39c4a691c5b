"""Units' recent decisions, to answer their next selections without a call.

It holds only answers that reached their caller. The client never cancels such a decision by itself,
and the service spares it when another selection for the unit is cancelled by its request id.
"""

import threading
from collections import OrderedDict
from dataclasses import replace

from banditd._decisions import Decision, Reason
from banditd._messages.decode import qualify
from banditd._messages.items import Item

_MAX_UNITS = 10_000
_THE_UNITS_OWN = (Reason.POLICY, Reason.UNIFORM, Reason.STICKY)

_Key = tuple[str, str]  # the experiment and the unit


class StickyCache:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.RLock()  # for writers; a reader makes one atomic look-up
        # Each with the time at which it expires, oldest first.
        self._decisions: OrderedDict[_Key, tuple[Decision, float]] = OrderedDict()
        self._keys_by_id: dict[str, _Key] = {}
        # Goes up with each change, which may outdate the answers that are then on their way.
        self.version = 0

    def get(self, selection: Item, now: float) -> Decision | None:
        """What the service would answer, unless the experiment has changed."""
        key = _key(selection)
        entry = self._decisions.get(key) if key else None
        if entry is None:
            return None
        decision, expires = entry
        if now >= expires or decision.arm in selection.get("exclude_arms", ()):
            return None
        return decision

    def put(self, selection: Item, answer: object, asked_at: float, version: int) -> None:
        """`version` is the cache's when the service was asked."""
        key = _key(selection)
        if key is None or type(answer) is not Decision or answer.reason is Reason.EXCLUDED:
            return
        with self._lock:
            self._drop(key)
            if answer.reason in _THE_UNITS_OWN and version == self.version:
                repeat = replace(answer, reason=Reason.STICKY, propensity=None)
                self._decisions[key] = repeat, asked_at + self._seconds
                self._keys_by_id[repeat.id] = key
                if len(self._decisions) > _MAX_UNITS:
                    self._drop(next(iter(self._decisions)))

    def forget_cancelled(self, cancel: Item) -> None:
        experiment = cancel["experiment"]
        with self._lock:
            self.version += 1
            if "unit" in cancel:
                self._drop((experiment, cancel["unit"]))
            elif key := self._keys_by_id.get(qualify(experiment, cancel.get("decision_id", ""))):
                self._drop(key)

    def forget(self, experiment: str | None = None) -> None:
        """Drops one experiment's decisions, or all."""
        with self._lock:
            self.version += 1
            for key in [key for key in self._decisions if experiment in (None, key[0])]:
                self._drop(key)

    def _drop(self, key: _Key) -> None:
        if entry := self._decisions.pop(key, None):
            self._keys_by_id.pop(entry[0].id, None)


def _key(selection: Item) -> _Key | None:
    """None if only the service can answer. A request id must get its first answer, however old."""
    if "unit" not in selection or "force_arm" in selection or "request_id" in selection:
        return None
    return selection["experiment"], selection["unit"]
