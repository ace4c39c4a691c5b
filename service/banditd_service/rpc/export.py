"""ExportLog: pages of the log as serialized messages."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

from banditd.v1 import banditd_pb2 as pb
from banditd_service import heavy
from banditd_service.app.service import Service
from banditd_service.domain.limits import MAX_MESSAGE_BYTES
from banditd_service.store.log import Page, read_log

_EVENTS_PER_MESSAGE = 100  # so many of the largest decisions fit one message


async def export_log(service: Service, request: pb.ExportLogRequest) -> AsyncIterator[bytes]:
    encode = _in_columns if request.in_columns else _in_events
    async with aclosing(read_log(service.catalog, request.name, request.after)) as pages:
        async for page in pages:
            for message in await heavy.run_if(page.is_large, _transcode, page.decode, encode):
                yield message


def _transcode(decode: Callable[[], Page], encode: Callable[[Page], list[bytes]]) -> list[bytes]:
    page = decode()
    return encode(page) if page.cursors else []


def _in_columns(page: Page) -> list[bytes]:
    message = pb.ExportLogResponse(columns=pb.LogColumns(**page._asdict())).SerializeToString()
    if len(message) <= MAX_MESSAGE_BYTES or not (half := len(page.cursors) // 2):
        return [message]
    return _in_columns(page.part(slice(half))) + _in_columns(page.part(slice(half, None)))


def _in_events(page: Page) -> list[bytes]:
    templates = [pb.LogEvent(**fields) for fields in page.templates]
    messages: list[pb.ExportLogResponse] = []
    for place, (index, cursor, time_ms, round_, value, id_) in enumerate(
        zip(*page[1:], strict=True)
    ):
        if place % _EVENTS_PER_MESSAGE == 0:
            messages.append(pb.ExportLogResponse())
        event = messages[-1].events.add()
        event.CopyFrom(templates[index])
        event.cursor = cursor
        event.time.seconds, event.time.nanos = time_ms // 1000, time_ms % 1000 * 1_000_000
        match event.WhichOneof("event"):
            case "decision":
                event.decision.round, event.decision.decision_id = round_, id_
            case "reward":
                event.reward.round, event.reward.reward = round_, value
            case "metric":
                event.metric.round, event.metric.value = round_, value
            case "cancel":
                event.cancel.round = round_
    return [message.SerializeToString() for message in messages]
