"""Counting this process's requests to deployments, and reporting them to the head."""

import itertools
import logging

import trio

import actors
from actors import wire
from runtime.base._waiting import persistently
from runtime.model.serving._counts import CountedAs, Counts, Outcome, outcome_of_status
from runtime.model.serving._request import HTTPError
from runtime.services._counting import RequestCounterService

logger = logging.getLogger("runtime.serve")

_REPORT_INTERVAL_SECONDS = 0.5
_LAST_REPORT_SECONDS = 1.0


class RequestReporter:
    """Sends one report for all deployments at most twice a second, and nothing while there are no requests.

    While the head is down the counts add up here, so they take no more memory as time passes.
    """

    def __init__(self, endpoint: wire.Endpoint, head: wire.Address) -> None:
        self._sender = str(endpoint.address.id)
        self._counter = RequestCounterService.at(endpoint, head)
        self._unsent: dict[CountedAs, wire.Timing] = {}
        self._is_sending = False
        self._is_closing = False
        self._changes = wire.ChangeNotifier()

    def count(self, key: CountedAs, seconds: float, outcome: Outcome) -> None:
        timing = self._unsent.get(key)
        if timing is None:
            timing = self._unsent[key] = wire.Timing()
            self._changes.notify()
        timing.add(seconds, outcome)

    async def run(self) -> None:
        for number in itertools.count(1):
            await self._changes.wait_until(lambda: self._unsent)
            with trio.move_on_after(_REPORT_INTERVAL_SECONDS):
                await self._changes.wait_until(lambda: self._is_closing)
            counts = {key: _as_counts(timing) for key, timing in self._unsent.items()}
            self._unsent, self._is_sending = {}, True
            try:
                await persistently(self._counter.report, self._sender, number, counts)
            except actors.ActorError as error:
                # The program's own calls report a head that refuses this process.
                logger.debug("the head did not take the counts of requests: %s", error)
            self._is_sending = False
            self._changes.notify()

    async def send_last_report(self) -> None:
        """Report at once, as this process is about to disconnect. A head that is down delays that little."""
        if self._unsent or self._is_sending:
            self._is_closing = True
            self._changes.notify()
            with trio.move_on_after(_LAST_REPORT_SECONDS, shield=True):
                await self._changes.wait_until(lambda: not self._unsent and not self._is_sending)


def _as_counts(timing: wire.Timing) -> Counts:
    outcomes = timing.outcomes
    lost, abandoned = outcomes["lost"], outcomes["abandoned"]
    errors = outcomes["client_error"] + abandoned, outcomes["server_error"] + lost
    return Counts(outcomes["ok"], *errors, lost, timing.seconds, tuple(timing.buckets), abandoned)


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
