"""The interface that the `runtime` package uses, beyond the public names of `actors`.

It exports each name that it imports from the layers, and `runtime` uses every one of them. Applications need
none of it, and it may change in any release.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import actors._api
from actors._base.addresses import Address, Location, Service
from actors._base.annotations import annotations_of, reduce_forward_ref, settle_annotations, signature_of
from actors._base.any_loop_changes import AnyLoopNotifier
from actors._base.bounded_dict import BoundedDict, IncarnationsByName
from actors._base.changes import ChangeNotifier
from actors._base.class_names import SCRIPT_MODULE_NAME, find_class, module_name_of, qualified_name
from actors._base.errors import WrongRelease, hiding_own_frames
from actors._base.library_settings import (
    LibrarySettings,
    apply_library_settings,
    read_library_settings,
    read_thread_settings,
    with_thread_settings,
)
from actors._base.meters import (
    TIMING_BUCKET_SECONDS,
    MetricSeries,
    metered_name,
    meters,
    overflow_series,
)
from actors._base.nurseries import open_nursery, open_shielded_nursery
from actors._base.old_paths import current_path, set_public_module
from actors._base.release import EARLIER_RELEASES, RELEASE
from actors._base.simulation import new_random, next_tick, tick
from actors._base.tracebacks import advisers, format_error, is_framework_code, is_users_file
from actors._calls.actor import KEYED_CONCURRENCY
from actors._calls.any_loop import for_any_loop, from_any_loop, on_trio
from actors._calls.calling import (
    MAX_RERUNS,
    CallAttempts,
    CallTarget,
    StreamCall,
    call_target,
    note_call_failure,
    tell,
)
from actors._calls.chains import CallChain, current_chain, show_chain
from actors._calls.decorators import handler_of, is_async
from actors._calls.descriptions import DESCRIPTION_CODEC, Description
from actors._calls.digests import digest_of_arguments, digest_of_pickle, digest_of_value
from actors._calls.duplex import DuplexCall
from actors._calls.handlers import MethodHandler
from actors._calls.interface import (
    ActorInterface,
    CalleeMethod,
    CallerMethod,
    evaluate_annotation,
    function_codec,
    interface_of,
    split_factory,
    split_partial,
)
from actors._calls.keyed import MAX_IDEMPOTENCY_KEY, current_turn, idempotency_key
from actors._calls.keys import KEY_END, handled_key
from actors._calls.outgoing import CallChannel, OutgoingCall
from actors._calls.portal import in_context
from actors._calls.refs import BoundMessage, make_ref, retarget, target_of
from actors._calls.scope import CallScope
from actors._calls.trace import (
    REQUEST_ID_PATTERN,
    RequestTrace,
    current_trace,
    request_id_of,
    trace_to_send,
    tracing,
)
from actors._calls.unawaited import is_in_event_loop, marked_async, run_watched
from actors._local.child import actor_label, current_lineage
from actors._local.duplex import Duplex
from actors._local.host import ActorHost, current_actor_host, use_actor_host
from actors._local.incoming import Request
from actors._local.inspection import (
    ActorActivity,
    ProcessSnapshot,
    RunningCall,
    StackFrame,
    ThreadStack,
    take_snapshot,
)
from actors._local.pace import AnswerPace
from actors._local.readings import (
    OUTCOMES_SUFFIX,
    USER_METRIC_PREFIX,
    MetricsReading,
    MetricValues,
    add_metric_values,
    read_metrics,
)
from actors._local.records import ActorRecord, ActorSummary
from actors._local.restart_policy import check_restart, restart_backoff, wants_restart
from actors._local.running_actor import RunningActor, running_actor_of
from actors._local.supervisor import BaseSupervisor
from actors._local.turns import BurstTimer
from actors._remote.death_reporter import DEATH_REPORTER_SERVICE, DeathReporter, ProcessStatus
from actors._remote.endpoint import Endpoint, open_endpoint
from actors._remote.leaders import NoLeader
from actors._remote.registry import REGISTRY_SERVICE, ActorRegistry, Registry, unwrap_actor_errors
from actors._remote.targets import ENDPOINT_CLOSED, RemoteRoute
from actors._remote.tickets import fingerprint_of
from actors._transport.handshake import PROTOCOL_VERSION, GroupView
from actors._transport.kept_replies import WITNESSED_BYTES, KeptReplies, PrivateMemory
from actors._transport.messages import CALL_REQUEST, STREAM_REQUEST, TELL_REQUEST
from actors._transport.network import Network, format_url, listening_socket, parse_url, split_urls
from actors._transport.started_calls import DeathNotice, StartedCallsSnapshot, started_calls_key
from actors._transport.tls import Tls
from actors._values.classes import name_to_send
from actors._values.codec import SignatureCodec, ValueCodec
from actors._values.huge_pages import move_to_huge_pages, suits_huge_pages
from actors._values.mismatches import MAX_VALUE_DEPTH
from actors._values.packing import pack_tree
from actors._values.payloads import LARGE_BUFFER_BYTES, MultipartPayload, check_message_size, size_of
from actors._values.pickled_names import PickledNames
from actors._values.readable import as_readable
from actors._values.references import RefContext
from actors._values.registrations import Registration, registration_of, registrations
from actors._values.remote_errors import decode_error, encode_error
from actors._values.segments import Segment
from actors._values.shapes import TypeShape, shape_of, shape_of_class
from actors._values.shared import (
    HeldNames,
    NotFetched,
    decode_fetching,
    fetch_named,
    forget_unused_values,
    local_segments,
    sending_by_name,
)
from actors._values.snapshots import EncodedValue, decode_segment
from actors._values.stored import Document, StoredCodec, StoredContext, refuse_pickles


def open_sync(make: Callable[[], AbstractAsyncContextManager[Any]]) -> AbstractContextManager[Any]:
    """Turn the `async with` block that `make` returns into a `with` block for synchronous code."""
    from actors._bridge.sync_caller import SyncCaller  # Only synchronous programs pay for this import.

    return SyncCaller(None).block(make)


def sync_view(host: ActorHost, subject: object) -> Any:
    """Wrap an object whose methods are written for Trio, so that synchronous code can call them."""
    from actors._bridge.sync_caller import SyncCaller

    return SyncCaller(host).present(subject)


def submit_future(
    scope: CallScope, prepare: Callable[[Any], Any], function: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """Start the async call `prepare(function)(*args)` from synchronous code, and return its future."""
    from actors._bridge.futures import submit

    return submit(scope, prepare, function, args)


def cancel_futures(scope: CallScope) -> int:
    """Cancel what was submitted through `scope` and is unfinished, and return how many futures that is."""
    from actors._bridge import futures

    return futures.cancel_futures(scope)


def reconnect_endpoint(inherited: Endpoint) -> Endpoint:
    """In a forked child, return the child's own endpoint in place of one of its parent's."""
    from actors._bridge import reconnecting

    return reconnecting.reconnect_endpoint(inherited)
