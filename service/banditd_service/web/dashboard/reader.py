"""All that the dashboard asks of the service, at a cost that does not grow with its viewers."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from banditd_service import heavy
from banditd_service.app.audits import Audits
from banditd_service.app.service import Service
from banditd_service.domain.audit import AuditOptions
from banditd_service.domain.errors import BanditError, ExperimentNotFound, StoreUnavailable
from banditd_service.store.changes import read_changes
from banditd_service.web.dashboard.cache import BriefCache
from banditd_service.web.dashboard.listing import Listing, Row, summarize
from banditd_service.web.dashboard.paging import Page
from banditd_service.web.dashboard.survey import Survey
from banditd_service.web.dashboard.views import Details, details

log = logging.getLogger(__name__)

_CHANGES_SHOWN = 20


class Reader:
    def __init__(self, service: Service) -> None:
        self._catalog = service.catalog
        self._audits = Audits(service.catalog)
        self._management = service.management
        self._names = BriefCache(lambda _: service.management.names(), seconds=1)
        self._survey = Survey(self._read_row)
        self._details = BriefCache(self._read_details, seconds=1)

    async def listing(self, page_of: Callable[[Listing], Page[Row]]) -> Listing:
        """The rows that `page_of` picks are the first to be brought up to date."""
        await asyncio.sleep(0)
        self._survey.follow(await self._names.get(""))
        await self._survey.refresh(row.name for row in page_of(self._survey.listing()).items)
        return self._survey.listing()

    async def details(self, name: str) -> Details:
        return await self._details.get(name)

    async def _read_row(self, name: str) -> Row | None:
        try:
            return Row(name, summarize(*await self._audits.audit(name, AuditOptions())))
        except ExperimentNotFound:
            return None
        except StoreUnavailable as error:
            # Raises in turn if all of Redis is away, which is no fault of this experiment.
            await self._management.page(size=1)
            return Row(name, problem=str(error))
        except BanditError as error:
            return Row(name, problem=str(error))
        except Exception:  # or one experiment would keep all those after it from being read
            log.exception("the audit of %s failed", name)
            return Row(name, problem="its audit failed; the service's log says why")

    async def _read_details(self, name: str) -> Details:
        snapshot, audit = await self._audits.audit(name, AuditOptions(include_timeline=True))
        history = await self._catalog.use(
            name, partial(read_changes, count=_CHANGES_SHOWN, after=None)
        )
        return await heavy.run(details, snapshot, audit, history)
