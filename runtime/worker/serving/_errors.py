"""Writing handlers' errors in their replica's log, which is where a deployment's owner looks for them."""

import logging

from actors import wire
from runtime.model.keyed._envelope import BadKey
from runtime.model.serving._request import HTTPError

logger = logging.getLogger("runtime.serve")


def log_handlers_errors(host: wire.ActorHost, replica_id: str) -> None:
    def log(actor_id: str, method: str, trace: wire.RequestTrace, error: BaseException) -> None:
        status = getattr(error, "status", None) if isinstance(error, HTTPError) else None
        is_callers_fault = isinstance(error, BadKey) or (type(status) is int and status < 500)
        if actor_id == replica_id and not is_callers_fault:
            # A batch runs under the ids of all its requests, so name the one that failed.
            logger.error("%s failed", method, exc_info=error, extra={"request_id": wire.request_id_of(trace)})

    host.on_handler_error = log
