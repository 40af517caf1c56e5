"""Counting this process's requests to deployments, and reporting them to the head."""

import itertools
import logging
import secrets
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace

import trio

import actors
from actors import wire
from runtime.model.serving._counts import (
    LATENCY_BOUNDS,
    CountedAs,
    Counts,
    Outcome,
    Report,
    outcome_of_status,
)
from runtime.model.serving._request import HTTPError
from runtime.services._counting import RequestCounterService

logger = logging.getLogger("runtime.serve")

_REPORT_INTERVAL_SECONDS = 0.5
_LAST_REPORT_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_ATTEMPT_SECONDS = 2.0
"""While the head does not answer, this is also the time from one report to the next."""
_MOST_KEPT = 900
_MOST_SENT_AT_ONCE = 64


class _Tally:
    __slots__ = ("latencies", "outcomes", "seconds")

    def __init__(self) -> None:
        self.latencies: defaultdict[int, int] = defaultdict(int)
        self.outcomes: defaultdict[Outcome, int] = defaultdict(int)
        self.seconds = 0.0

    def add(self, seconds: float, outcome: Outcome) -> None:
        self.latencies[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self.outcomes[outcome] += 1
        self.seconds += seconds

    def as_counts(self) -> Counts:
        outcomes = self.outcomes
        lost, abandoned = outcomes["lost"], outcomes["abandoned"]
        errors = outcomes["client_error"] + abandoned, outcomes["server_error"] + lost
        return Counts(outcomes["ok"], *errors, lost, self.seconds, dict(self.latencies), abandoned)


class RequestReporter:
    """Sends one report for all deployments at most twice a second, and nothing while there are no requests.

    A report is kept until a head has stored it, so a head that dies loses none. Once `_MOST_KEPT` are
    waiting, further requests add up in one tally, which takes no more memory as time passes.
    """

    def __init__(self, endpoint: wire.Endpoint, head: wire.Address) -> None:
        self._sender = secrets.token_hex(8)
        self._counter = RequestCounterService.at(endpoint, head)
        self._tallies: dict[CountedAs, _Tally] = {}
        self._kept: list[tuple[float, Report]] = []
        """Each report, after the time at which it was made."""
        self._numbers = itertools.count(1)
        self._attempt = trio.CancelScope()
        self._is_closing = False
        self._changes = wire.ChangeNotifier()

    def count(self, key: CountedAs, seconds: float, outcome: Outcome) -> None:
        tally = self._tallies.get(key)
        if tally is None:
            tally = self._tallies[key] = _Tally()
            self._changes.notify()
        tally.add(seconds, outcome)

    async def run(self) -> None:
        while True:
            await self._changes.wait_until(lambda: self._tallies)
            due = trio.current_time()
            while self._tallies or self._kept:
                if not self._kept:
                    with trio.move_on_at(due + _REPORT_INTERVAL_SECONDS):
                        await self._changes.wait_until(lambda: self._is_closing)
                self._make_report(due := trio.current_time())
                with trio.CancelScope() as self._attempt:
                    if not await self._send(due):
                        await wire.tick(_RETRY_SECONDS)

    async def send_last_report(self) -> None:
        """Report at once, as this process is about to disconnect. A head that is down delays that little."""
        if self._tallies or self._kept:
            self._is_closing = True
            self._attempt.cancel()
            self._changes.notify()
            with trio.move_on_after(_LAST_REPORT_SECONDS, shield=True):
                await self._changes.wait_until(lambda: not self._tallies and not self._kept)

    def _make_report(self, now: float) -> None:
        kept = self._kept
        is_due = not kept or (now >= kept[-1][0] + _ATTEMPT_SECONDS and len(kept) < _MOST_KEPT)
        if self._tallies and is_due:
            tallies, self._tallies = self._tallies, {}
            counts = {key: tally.as_counts() for key, tally in tallies.items()}
            kept.append((now, Report(next(self._numbers), counts)))

    async def _send(self, now: float) -> bool:
        """Return whether a head answered."""
        reports = [replace(report, age=now - made) for made, report in self._kept[:_MOST_SENT_AT_ONCE]]
        try:
            with trio.fail_after(_ATTEMPT_SECONDS):
                await self._counter.report(self._sender, reports, not self._is_closing)
        except (actors.ActorDied, actors.ActorUnreachable, trio.TooSlowError):
            return False
        except actors.ActorError as error:
            # The program's own calls report a head that refuses this process.
            logger.debug("the head did not take the counts of requests: %s", error)
        del self._kept[: len(reports)]
        self._changes.notify()
        return True


def outcome_of_error(error: BaseException, was_sent: bool) -> Outcome:
    """Decide whose fault it is that a call through a handle raised `error`."""
    if isinstance(error, actors.RemoteError):
        status = getattr(error, "status", None) if isinstance(error, HTTPError) else None
        return outcome_of_status(max(status, 400)) if type(status) is int else "server_error"
    if isinstance(error, actors.ActorDied | actors.ActorUnreachable):
        return "lost"
    if isinstance(error, actors.EncodingError):
        # The path of a bad argument starts with its name. A result that is too large has no path.
        is_result = was_sent and error.path.partition(".")[0].partition("[")[0] in ("return", "")
        return "server_error" if is_result else "client_error"
    if isinstance(error, actors.UnknownMethod | actors.ActorNotFound):
        return "client_error"
    # Any other exception is the caller's own, such as its cancellation.
    return "server_error" if isinstance(error, actors.ActorError) else "abandoned"
