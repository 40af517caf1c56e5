"""The interface that the `runtime` package uses, beyond the public names of `actors`.

It exports exactly what `runtime` imports. Applications need none of it, and it may change in any release.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from actors._base.addresses import Address, Location, Service
from actors._base.bounded_dict import Incarnations, Recent
from actors._base.changes import Changes
from actors._base.class_names import (
    SCRIPT_ALIAS,
    find_class,
    module_name_of,
    qualified_name,
    set_public_module,
)
from actors._base.errors import hiding_own_frames
from actors._base.limits import Limits
from actors._base.meters import BUCKET_SECONDS, Series, is_own, metered_name, meters, overflow_of
from actors._base.nurseries import open_nursery, open_outlasting
from actors._base.old_paths import current_path
from actors._base.tracebacks import format_error, is_users_file
from actors._calls.any_loop import for_any_loop, from_any_loop, on_trio
from actors._calls.calling import MAX_RERUNS, Attempts, Stream, Target, call, note_failure
from actors._calls.chains import Chain, current_chain
from actors._calls.descriptions import Description
from actors._calls.handlers import Handler
from actors._calls.interface import (
    Interface,
    Message,
    Method,
    function_codec,
    interface_of,
    split_factory,
    split_partial,
)
from actors._calls.outgoing import Channel, Exchange
from actors._calls.refs import BoundMessage, make_ref, retarget, target_of
from actors._calls.scope import Scope
from actors._calls.trace import REQUEST_ID, Trace, current_trace, request_id_of, trace_to_send, tracing
from actors._local.child import current_lineage, label_for
from actors._local.host import Site, current_site, use_site
from actors._local.inspection import Activity, Frame, RunningCall, Snapshot, ThreadStack, take_snapshot
from actors._local.pace import Pace
from actors._local.readings import OUTCOMES, USERS, Reading, Values, add_values, take_reading
from actors._local.records import Record, Summary
from actors._local.restart_policy import backoff, check_restart, wants_restart
from actors._local.running_actor import Cell, cell_of
from actors._local.supervisor import BaseSupervisor
from actors._remote.death_reporter import WITNESS, Fate, Witness
from actors._remote.endpoint import Endpoint, open_endpoint
from actors._remote.registry import REGISTRY, Keeper, Registry, own_errors
from actors._remote.targets import CLOSED, RemoteRoute, describe_remote
from actors._transport.messages import CALL, TELL
from actors._transport.network import Network, bind, format_url, parse_url
from actors._transport.started_calls import MARKS_SIZE, DeathNotice, Started
from actors._transport.tls import Tls, TlsError
from actors._values.classes import registration_of
from actors._values.codec import SignatureCodec, ValueCodec
from actors._values.packing import pack
from actors._values.parcels import LARGE_BUFFER_BYTES, Parcel, check_size
from actors._values.references import Context
from actors._values.remote_errors import decode_error, encode_error
from actors._values.shapes import Shape, shape_of
from actors._values.walk import MAX_DEPTH

__all__ = [
    "BUCKET_SECONDS",
    "CALL",
    "CLOSED",
    "LARGE_BUFFER_BYTES",
    "MARKS_SIZE",
    "MAX_DEPTH",
    "MAX_RERUNS",
    "OUTCOMES",
    "REGISTRY",
    "REQUEST_ID",
    "SCRIPT_ALIAS",
    "TELL",
    "USERS",
    "WITNESS",
    "Activity",
    "Address",
    "Attempts",
    "BaseSupervisor",
    "BoundMessage",
    "Cell",
    "Chain",
    "Changes",
    "Channel",
    "Context",
    "DeathNotice",
    "Description",
    "Endpoint",
    "Exchange",
    "Fate",
    "Frame",
    "Handler",
    "Incarnations",
    "Interface",
    "Keeper",
    "Limits",
    "Location",
    "Message",
    "Method",
    "Network",
    "Pace",
    "Parcel",
    "Reading",
    "Recent",
    "Record",
    "Registry",
    "RemoteRoute",
    "RunningCall",
    "Scope",
    "Series",
    "Service",
    "Shape",
    "SignatureCodec",
    "Site",
    "Snapshot",
    "Started",
    "Stream",
    "Summary",
    "Target",
    "ThreadStack",
    "Tls",
    "TlsError",
    "Trace",
    "ValueCodec",
    "Values",
    "Witness",
    "add_values",
    "backoff",
    "bind",
    "call",
    "cell_of",
    "check_restart",
    "check_size",
    "current_chain",
    "current_lineage",
    "current_path",
    "current_site",
    "current_trace",
    "decode_error",
    "describe_remote",
    "encode_error",
    "find_class",
    "for_any_loop",
    "format_error",
    "format_url",
    "from_any_loop",
    "function_codec",
    "hiding_own_frames",
    "interface_of",
    "is_own",
    "is_users_file",
    "label_for",
    "make_ref",
    "metered_name",
    "meters",
    "module_name_of",
    "note_failure",
    "on_trio",
    "open_endpoint",
    "open_nursery",
    "open_outlasting",
    "open_sync",
    "overflow_of",
    "own_errors",
    "pack",
    "parse_url",
    "qualified_name",
    "registration_of",
    "request_id_of",
    "retarget",
    "set_public_module",
    "shape_of",
    "split_factory",
    "split_partial",
    "sync_view",
    "take_reading",
    "take_snapshot",
    "target_of",
    "trace_to_send",
    "tracing",
    "use_site",
    "wants_restart",
]


def open_sync(make: Callable[[], AbstractAsyncContextManager[Any]]) -> AbstractContextManager[Any]:
    """Turn the `async with` block that `make` returns into a `with` block for synchronous code."""
    from actors._bridge.sync_caller import SyncCaller  # Only synchronous programs pay for this import.

    return SyncCaller(None).block(make)


def sync_view(site: Site, subject: object) -> Any:
    """Wrap an object whose methods are written for Trio, so that synchronous code can call them."""
    from actors._bridge.sync_caller import SyncCaller

    return SyncCaller(site).present(subject)
