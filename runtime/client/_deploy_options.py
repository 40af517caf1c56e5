"""The options of `deploy` and `open_pool`, checked and made into a spec."""

from dataclasses import replace
from typing import Any

import actors
from actors.wire import interface_of
from runtime.base._checks import check_amount, check_count, check_name
from runtime.client.session._session import ClusterSession
from runtime.model._env import WorkOptions
from runtime.model._needs import Needs, check_needs
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._spec import MAX_REPLICAS, Autoscale, DeploymentSpec

_DEFAULT_MAX_QUEUED = 1024
_DEFAULT_DRAIN_SECONDS = 30.0


class ReplicaOptions(WorkOptions, total=False):
    replicas: int | Autoscale
    """How many replicas to run. The default is 1."""
    concurrency: int | None
    """How many calls each replica runs at once. The default is the class's `concurrency`."""
    max_ongoing: int | None
    """The most requests that one replica holds, running or waiting.

    The default is 2 x concurrency x largest batch, at least 8, and stretches to 128 for a fast replica.
    """
    max_queued: int
    """How many requests may wait in one calling process before more get `Overloaded`. The default is 1024."""
    start_timeout: float | None
    """Seconds to wait for a replica to be ready. The default is the cluster's setting of this name."""
    drain_timeout: float
    """Seconds for a replica that is being removed to finish its requests. The default is 30."""


def check_options(options: ReplicaOptions) -> Needs:
    needs = check_needs(options, ReplicaOptions)
    if not isinstance(replicas := options.get("replicas", 1), Autoscale):
        check_count("replicas", replicas, 1, MAX_REPLICAS)
    check_count("concurrency", _or_default(options.get("concurrency"), 1), 1)
    check_count("max_ongoing", _or_default(options.get("max_ongoing"), 1), 1)
    check_count("max_queued", options.get("max_queued", _DEFAULT_MAX_QUEUED), 0)
    check_amount("drain_timeout", options.get("drain_timeout", _DEFAULT_DRAIN_SECONDS))
    check_amount("start_timeout", _or_default(options.get("start_timeout"), 1))
    return needs


async def make_spec(
    session: ClusterSession,
    parts: tuple[type[actors.Actor], tuple[Any, ...], dict[str, Any]],
    options: ReplicaOptions,
    name: str,
    exposure: Exposure | None = None,
    version: str | None = None,
    max_unavailable: int = 0,
) -> DeploymentSpec:
    needs = check_options(options)
    check_name(name)
    if version is not None:
        check_name(version)
    interface = interface_of(parts[0])
    concurrency = _or_default(options.get("concurrency"), interface.options.concurrency)
    # The factor of two lets the next batch gather while this one runs.
    max_ongoing = _or_default(options.get("max_ongoing"), max(8, 2 * concurrency * interface.largest_batch))
    check_count("max_unavailable", max_unavailable, 0)
    program = replace(
        await session.ship(*parts, options.get("env"), is_replica=True),
        grace=float(options.get("drain_timeout", _DEFAULT_DRAIN_SECONDS)),
        start_timeout=float(_or_default(options.get("start_timeout"), session.settings.start_timeout)),
    )
    return DeploymentSpec(
        name=name,
        program=program,
        replicas=options.get("replicas", 1),
        concurrency=concurrency,
        max_ongoing=max_ongoing,
        max_queued=options.get("max_queued", _DEFAULT_MAX_QUEUED),
        batch_size=interface.largest_batch,
        max_unavailable=max_unavailable,
        needs=needs,
        version=version,
        exposure=exposure,
        console=session.console,
        elastic=options.get("max_ongoing") is None,
    )


def _or_default(value: Any, default: Any) -> Any:
    return default if value is None else value
