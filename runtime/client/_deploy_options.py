"""The options of `deploy` and `open_pool`, checked and made into a spec."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import actors
from actors.wire import KEYED_CONCURRENCY, digest_of_value, interface_of, shape_of
from runtime.base._checks import check_amount, check_count, check_name, is_number
from runtime.client.keyed._classes import check_keyed
from runtime.client.serving._exposing import expose
from runtime.client.session._session import ClusterSession
from runtime.model._env import WorkOptions
from runtime.model._needs import Needs, check_needs
from runtime.model.keyed._keys import SHARDS
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._spec import MAX_REPLICAS, Autoscale, DeploymentSpec, UserConfig
from runtime.model.serving._user_config import config_annotation, config_codec, takes_config
from runtime.model.serving._versions import Deploy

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
    user_config: Any
    """A value for each replica's `reconfigure`. If omitted, a deployment keeps the one that it has."""


def check_options(options: ReplicaOptions) -> Needs:
    needs = check_needs(options, ReplicaOptions)
    replicas: object = options.get("replicas", 1)
    if isinstance(replicas, dict) or replicas == "auto":
        raise ValueError(f"to autoscale, pass replicas=runtime.Autoscale(min, max, target), not {replicas!r}")
    if not isinstance(replicas, Autoscale):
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
    uploads: bool = True,
) -> DeploymentSpec:
    needs = check_options(options)
    user_config = _encode_config(session, parts[0], options.get("user_config"))
    check_name(name)
    if version is not None:
        check_name(version)
    interface = interface_of(parts[0])
    concurrency = _or_default(options.get("concurrency"), interface.options.concurrency)
    # The factor of two lets the next batch gather while this one runs.
    max_ongoing = _or_default(options.get("max_ongoing"), max(8, 2 * concurrency * interface.largest_batch))
    if interface.options.keyed:
        _check_keyed_options(options)
        check_keyed(parts[0], session.endpoint)
        # The default is well above what one key may queue, so that a slow key does not fill its replica.
        concurrency = max_ongoing = _or_default(options.get("max_ongoing"), 4 * interface.options.mailbox)
    check_count("max_unavailable", max_unavailable, 0)
    program = replace(
        await session.ship(*parts, options.get("env"), is_replica=True, uploads=uploads),
        grace=float(options.get("drain_timeout", _DEFAULT_DRAIN_SECONDS)),
        start_timeout=float(_or_default(options.get("start_timeout"), session.settings.start_timeout)),
    )
    if user_config is not None:
        values = [program.arguments or b"", *(program.snapshot.globals.values() if program.snapshot else ())]
        session.check_program_size(
            len(user_config.data) + sum(map(len, values)), f"the user_config of {name}"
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
        elastic=options.get("max_ongoing") is None and not interface.options.keyed,
        user_config=user_config,
        keyed=interface.options.keyed,
    )


def _check_keyed_options(options: ReplicaOptions) -> None:
    if options.get("concurrency") not in (None, 1):
        raise ValueError(KEYED_CONCURRENCY)
    replicas = options.get("replicas", 1)
    check_count(
        "a keyed deployment's replicas",
        replicas.max if isinstance(replicas, Autoscale) else replicas,
        1,
        SHARDS,
    )


def check_canary(share: object) -> None:
    if share is not None and not (is_number(share) and 0 < share < 1):
        raise ValueError(f"canary is a part of the traffic, above 0 and below 1, such as 0.1; not {share!r}")


def make_deploy(
    session: ClusterSession,
    cls: type[actors.Actor],
    spec: DeploymentSpec,
    given: Container[str],
    canary: float | None,
) -> Deploy:
    """`given` has the names of the options that the user gave. The deployment keeps some of the others."""
    omitted = ["user_config"] if "user_config" not in given and takes_config(cls) else []
    omitted += ["replicas"] if "replicas" not in given and canary is not None else []
    return Deploy(session.endpoint.actor_host.new_id(), spec, canary, tuple(omitted))


async def inherit_exposure(
    session: ClusterSession, cls: type[actors.Actor], name: str, version: str | None
) -> Exposure | None:
    """Serve `cls` where and how the deployment `name` is served. A canary does so unless told otherwise."""
    if (old := (await session.controller.exposures()).get(name)) is None:
        return None
    token = old.token_hash  # It stands in for the token, which only has to exist for the OpenAPI document.
    grpc, origins = bool(old.grpc_methods), old.cors_origins
    try:
        new = expose(interface_of(cls), old.route, grpc, token, old.request_timeout, version, origins)
    except ValueError as error:
        raise TypeError(f"a canary must serve what {name} does, and {error}") from None
    return new and replace(new, token_hash=old.token_hash)


def _encode_config(session: ClusterSession, cls: type[actors.Actor], value: object) -> UserConfig | None:
    if value is None:
        return None
    codec = config_codec(cls)
    try:
        data = codec.encode(value, session.endpoint)
    except actors.EncodingError:
        if type(value) is not dict:
            raise
        from runtime.model.serving.json._reading import Reader

        # A dict may describe the dataclass or model, as a table in an application file does.
        converted = Reader().read(shape_of(config_annotation(cls)), value, "user_config")
        data = codec.encode(converted, session.endpoint)
    return UserConfig(data, digest_of_value(data))


def _or_default(value: Any, default: Any) -> Any:
    return default if value is None else value
