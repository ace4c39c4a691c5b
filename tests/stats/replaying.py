"""Replays a log that a test has made up."""

from dataclasses import asdict, dataclass

from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.replay import replay


@dataclass(frozen=True)
class ArmCounts:
    name: str
    retired: bool = False
    pulls: int = 0
    observations: int = 0
    reward_sum: float = 0.0
    cancelled: int = 0
    clipped: int = 0
    metrics: tuple = ()


def counts(kind, rounds, arms, model=""):
    return pb.LogEvent(**{kind: {"rounds": rounds, "arms": map(asdict, arms), "model": model}})


def replayed(experiment, events):
    """Each event is its own template, in pages of seven."""
    pages = [pb.LogColumns(templates=events[at : at + 7]) for at in range(0, len(events), 7)]
    for page in pages:
        for index, event in enumerate(page.templates):
            body = getattr(event, event.WhichOneof("event"))
            page.template_indexes.append(index)
            page.times_ms.append(0)
            page.rounds.append(getattr(body, "round", 0))
            page.values.append(event.reward.reward or event.metric.value)
    return replay(experiment, pages)
