"""Holds calls to different experiments for a moment, so that they go to Redis in one pipeline.

They cannot share a script call. But gRPC hands calls over one at a time, so each would otherwise
have a round trip of its own, whose system calls cost more than all the rest of its serving.
"""

import asyncio

_ENOUGH_CALLS = 32  # more would save little, and leave Redis idle meanwhile
_LULL_SECONDS = 0.002
_BRISK_CALLS = 3  # in that time. At a slower pace the replica has time to spare


class Convoy:
    def __init__(self) -> None:
        self._held: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._peak = self._earlier_peak = 0  # during this convoy, and during the last

    def join(self, in_progress: int) -> asyncio.Future[None]:
        """It is done when enough calls have come, or when they no longer come briskly.

        Callers may be waiting for their answers before they call again. So expect no more calls
        than have lately been `in_progress` at once, held ones included.
        """
        self._peak = max(self._peak, in_progress)
        if not self._held:
            self._look_again()
        self._held.append(departure := asyncio.Future[None]())
        if len(self._held) >= min(max(self._peak, self._earlier_peak), _ENOUGH_CALLS):
            self._depart()
        return departure

    def _look_again(self) -> None:
        before = len(self._held)

        def look() -> None:
            if len(self._held) - before >= _BRISK_CALLS:
                self._look_again()
            else:
                self._depart()

        self._timer = asyncio.get_running_loop().call_later(_LULL_SECONDS, look)

    def _depart(self) -> None:
        assert self._timer
        self._timer.cancel()
        self._earlier_peak, self._peak = self._peak, 0
        held, self._held = self._held, []
        for departure in held:
            if not departure.done():
                departure.set_result(None)
