"""The instruments of all of a replica's processes, as one set.

Each process counts in its own memory, and is read when there is a scrape. prometheus_client's
multiprocess mode would write every count to a file instead, and its files outlast a kill.
"""

import operator
from collections.abc import Callable, Iterable
from itertools import chain

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Reading = list[Metric]

# All else is added up.
_COMBINE: dict[str, Callable[[float, float], float]] = {
    "banditd_redis_up": min,
    "process_start_time_seconds": min,
    "process_open_fds": max,  # the limit is for each process, so compare it with the fullest
    "process_max_fds": min,
}
_ENDED = 0  # in place of a process id


class Totals(Collector):
    """`collect` may run on another thread, so the readings are replaced and never changed."""

    def __init__(self, own: Collector) -> None:
        self._own = own
        self._readings: dict[int, Reading] = {_ENDED: []}

    def note(self, pid: int, reading: Reading) -> None:
        self._readings = self._readings | {pid: reading}

    def retire(self, pid: int) -> None:
        """A worker's counts outlive it, so that no total falls. Its gauges do not."""
        readings = dict(self._readings)
        counts = [family for family in readings.pop(pid, []) if family.type != "gauge"]
        self._readings = readings | {_ENDED: _combined(readings[_ENDED] + counts)}

    def collect(self) -> Reading:
        return _combined(chain(self._own.collect(), *self._readings.values()))


def _combined(families: Iterable[Metric]) -> Reading:
    totals: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in families:
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        combine = _COMBINE.get(family.name, operator.add)
        for sample in family.samples:
            key = family.name, sample.name, tuple(sample.labels.items())
            values[key] = combine(values[key], sample.value) if key in values else sample.value
    for (family_name, name, labels), value in values.items():
        totals[family_name].add_sample(name, dict(labels), value)
    return list(totals.values())
