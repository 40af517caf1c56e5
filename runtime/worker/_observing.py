"""Turning on, in a worker, what the settings ask for."""

import logging

from actors.wire import metered_name
from runtime.base._settings import Settings
from runtime.base.logs._format import set_up_worker_logging
from runtime.model._specs import ActorSpec

logger = logging.getLogger("runtime")


def observe_worker(spec: ActorSpec, node: str | None, settings: Settings) -> None:
    """After the user's modules, which may have set up logging and tracing their own way."""
    set_up_worker_logging(spec.label, node, as_json=settings.json_logs)
    if settings.tracing:
        try:
            from runtime.client.observe._spans import export_spans, record_spans

            export_spans(metered_name(spec.label, spec.id), node)
            record_spans()
        except Exception as error:
            advice = "; install trio-actors[tracing] on this node" if isinstance(error, ImportError) else ""
            logger.warning("this worker records no spans: %s%s", error, advice)
