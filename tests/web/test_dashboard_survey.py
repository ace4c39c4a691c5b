"""The pace at which the list's rows are read, on a clock that the tests turn."""

import asyncio
import selectors

import pytest

from banditd_service.domain.errors import StoreUnavailable
from banditd_service.web.dashboard.listing import UNREADABLE, Row, Survey

NAMES = [f"{number:04}" for number in range(2000)]
SECONDS_PER_READ = 0.01


class SkippingLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer instead of waiting for it."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self.skip
        super().__init__(selector)

    def skip(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


class Bench:
    def __init__(self, runner):
        self.run = runner.run
        self.reads, self.waits, self.is_away = [], [], False
        self.survey = Survey(self.read)

    async def read(self, name):
        if self.is_away:
            raise StoreUnavailable("away")
        await asyncio.sleep(SECONDS_PER_READ)
        self.reads.append(name)
        return Row(name, UNREADABLE, "read")

    def watch(self, seconds, pages=(0,)):
        """A viewer for each of these pages."""

        async def view(page):
            clock = asyncio.get_running_loop().time
            for _ in range(seconds // 3):
                asked = clock()
                self.survey.follow(NAMES)
                await self.survey.refresh(NAMES[25 * page : 25 * (page + 1)])
                self.waits.append(clock() - asked)
                await asyncio.sleep(asked + 3 - clock())

        async def view_all():
            await asyncio.gather(*map(view, pages))

        self.run(view_all())
        return self.survey.listing().overview


@pytest.fixture
def bench():
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        yield Bench(runner)


@pytest.mark.parametrize("pages", [[0], [0] * 40, range(40)])
def test_reading_takes_a_fifth_of_the_time_however_many_watch(bench, pages):
    listing = bench.watch(30, pages)
    assert len(bench.reads) * SECONDS_PER_READ == pytest.approx(30 / 5, abs=0.6)
    assert listing.unread == len(NAMES) - len(set(bench.reads))
    assert max(bench.waits) <= 1.001


def test_rows_on_a_screen_come_first_and_the_rest_follow(bench):
    bench.watch(3, pages=[70])
    assert set(NAMES[1750:1775]) <= set(bench.reads)
    assert bench.watch(150, pages=[70]).unread == 0
    assert bench.reads.count("1750") > 15 > 3 > bench.reads.count("1000")


def test_reading_stops_when_nobody_watches_and_old_rows_are_forgotten(bench):
    bench.watch(3)
    bench.run(asyncio.sleep(3600))
    assert len(bench.reads) < 300
    bench.is_away = True
    assert bench.watch(3).unread == len(NAMES)


def test_reading_goes_on_after_an_outage(bench):
    bench.is_away = True
    assert bench.watch(6).unread == len(NAMES)
    bench.is_away = False
    assert bench.watch(3).unread < len(NAMES)
