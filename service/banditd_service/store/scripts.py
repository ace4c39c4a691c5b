"""Runs the scripts, and says what their refusals and Redis's failures mean."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from redis.exceptions import OutOfMemoryError, RedisError, ResponseError

from banditd_service.domain import errors
from banditd_service.domain.errors import BanditError, quote
from banditd_service.store.damage import damaged, log_once_a_minute, too_new
from banditd_service.store.keys import KeySpace
from banditd_service.store.lua import STEP_MS, script
from banditd_service.store.redis.connection import Address, describe
from banditd_service.store.redis.router import Keys, Router, Script

_LOADING_POLL_SECONDS = 0.1
_FULL = "Redis is full; raise its maxmemory, or delete an experiment"
# What a script passes on from a Redis that will not take its command: a code, or one of these.
_NOT_THE_SCRIPTS_FAULT = re.compile(r"[A-Z]{3,} |The user executing|.* the cluster is down")
log = logging.getLogger(__name__)

_DOUBT_MS = 60_000
_SLOWEST_READING_MS = 2000

# Unlike the monotonic clock, Linux's boot time runs on while the machine sleeps.
_elapsed = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Stale(Exception):
    """The experiment has changed since it was loaded, so the script did nothing."""


class Clock:
    """What a Redis's clock should say, so that a sudden step in it need not be believed.

    Scripts run on Redis's time. A leap forward would close windows and free data for good, even if
    it were taken back a moment later. So each script is told the time that the replica expects, and
    uses that while the two are far apart. The replica's own date plays no part, only time elapsed.
    """

    def __init__(self, server: str, seconds: Callable[[], float] = _elapsed) -> None:
        self._server = server
        self._seconds = seconds
        self._offset_ms: int | None = None  # Redis's time, less the time elapsed
        self._doubted_since_ms: int | None = None

    def elapsed_ms(self) -> int:
        return int(self._seconds() * 1000)

    def expected_ms(self) -> int:
        """0 before the first reading."""
        return 0 if self._offset_ms is None else self.elapsed_ms() + self._offset_ms

    def take_reading(self, redis_ms: int, asked_ms: int) -> None:
        """`asked_ms` is the time elapsed when Redis was asked."""
        if self.elapsed_ms() - asked_ms > _SLOWEST_READING_MS:
            return
        offset_ms = redis_ms - asked_ms
        step_ms = 0 if self._offset_ms is None else offset_ms - self._offset_ms
        if abs(step_ms) <= STEP_MS:
            if self._doubted_since_ms is not None:
                log.info("the clock of Redis at %s is right again", self._server)
        elif self._doubted_since_ms is None:
            self._doubted_since_ms = asked_ms
            self._warn(step_ms, "that is ignored unless it lasts a minute")
            return
        elif asked_ms < self._doubted_since_ms + _DOUBT_MS:
            return
        else:
            self._warn(step_ms, "that has lasted a minute, so experiments now go by it")
        self._offset_ms, self._doubted_since_ms = offset_ms, None

    def _warn(self, step_ms: int, consequence: str) -> None:
        way, size = "ahead" if step_ms > 0 else "back", describe_span(abs(step_ms))
        log.warning(
            "the clock of Redis at %s stepped %s by %s; %s", self._server, way, size, consequence
        )


def describe_span(milliseconds: int) -> str:
    return str(timedelta(seconds=round(milliseconds / 1000)))


class Scripts:
    def __init__(
        self, router: Router, key_space: KeySpace, observe: Callable[[float], None]
    ) -> None:
        """`observe` gets each round trip's seconds."""
        self.router = router
        self.key_space = key_space
        self._observe = observe
        self._clocks: dict[Address, Clock] = {}

    async def run(
        self, lua: Script, keys: Keys, args: Sequence[str | int] = (), *, durable: bool = False
    ) -> Any:
        """Runs a script at most once. A `durable` reply waits for the configured replicas."""
        started = time.perf_counter()
        args = (*args, self._clock(keys).expected_ms())  # which lua/modules/experiment.lua takes
        try:
            reply = await self.router.run(lua, keys, args, durable=durable)
        except RedisError as error:
            raise _failure(lua, keys.tag, error) from None
        finally:
            self._observe(time.perf_counter() - started)
        if isinstance(reply, str) and reply in _REFUSALS:
            raise _REFUSALS[reply](keys.tag)
        return reply

    async def read_meta(self, name: str, *fields: str) -> Any:
        """Of whatever version the experiment has."""
        return await self.run(script("read"), self.key_space.common(name), ("", "meta", *fields))

    async def probe(self, keys: Keys, *, write_bytes: int = 0, durable: bool = False) -> None:
        """Raises unless the keys' server takes writes, and reads its clock.

        A full one passes: it can be audited and freed.
        """
        clock = self._clock(keys)
        asked_ms = clock.elapsed_ms()
        seconds, micros = await self.run(script("probe"), keys, (write_bytes,), durable=durable)
        clock.take_reading(int(seconds) * 1000 + int(micros) // 1000, asked_ms)

    async def wait_until_ready(self) -> None:
        """Waits for a Redis that is loading its data, and for no other trouble."""
        while True:
            try:
                with redis_failures():
                    await self.router.refresh()
                return await self.probe(self.key_space.probe)
            except errors.StoreUnavailable as error:
                if "loading the dataset" not in str(error):
                    raise
            await asyncio.sleep(_LOADING_POLL_SECONDS)

    def _clock(self, keys: Keys) -> Clock:
        address = self.router.address(keys)
        if address not in self._clocks:
            self._clocks[address] = Clock(describe(address))
        return self._clocks[address]


# A script replies with a list, or with one word for why it did not run.
_REFUSALS: dict[str, Callable[[str], Exception]] = {
    "stale": Stale,
    "missing": lambda name: errors.ExperimentNotFound(
        f"there is no experiment {quote(name)}; check the name, or create it"
    ),
    "newer": too_new,
    "lost": lambda name: damaged(name, "some of its keys are gone"),
}


def _failure(lua: Script, name: str, error: RedisError) -> BanditError:
    text = str(error).partition("\n")[0]
    if rubbish := re.search(r"rubbish in \w+", text):
        return damaged(name, rubbish[0])
    if text.startswith("WRONGTYPE"):
        return damaged(name, "one of its keys was overwritten")
    is_from_script = type(error) is ResponseError and "user_script" in text
    if is_from_script and not _NOT_THE_SCRIPTS_FAULT.match(text):
        log_once_a_minute(f"a script failed on {quote(name)}: {lua.with_places(text)}")
        return errors.Internal()
    return _outage(error)


@contextmanager
def redis_failures() -> Iterator[None]:
    """For commands other than scripts."""
    try:
        yield
    except RedisError as error:
        raise _outage(error) from None


def _outage(error: RedisError) -> errors.StoreFull | errors.StoreUnavailable:
    if isinstance(error, OutOfMemoryError):
        log_once_a_minute(_FULL)
        return errors.StoreFull(_FULL)
    detail = str(error).partition(" script: ")[0].rstrip(".")[:200]
    return errors.StoreUnavailable(f"Redis is unavailable ({detail})")
