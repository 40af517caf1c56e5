"""What `load_bridge` hands to the lower layers."""

from trio.lowlevel import in_trio_task

from actors._bridge.asyncio_caller import AsyncioCaller
from actors._bridge.background import BACKGROUND_HOST
from actors._bridge.hosting import open_actor_loop
from actors._bridge.reconnecting import reconnect, reduce_target
from actors._bridge.task_group import open_asyncio_background
from actors._bridge.trio_caller import TrioCaller
from actors._calls.any_loop import Bridge
from actors._calls.scope import CallHost


def _async_caller(host: CallHost | None) -> AsyncioCaller | TrioCaller:
    return TrioCaller(host) if in_trio_task() else AsyncioCaller(host)


BRIDGE = Bridge(
    _async_caller, open_actor_loop, open_asyncio_background, BACKGROUND_HOST, reconnect, reduce_target
)
