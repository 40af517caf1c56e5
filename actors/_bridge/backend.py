"""What `load_bridge` hands to the lower layers."""

from actors._bridge.asyncio_caller import AsyncioCaller
from actors._bridge.background import BACKGROUND_HOST
from actors._bridge.hosting import open_actor_loop
from actors._bridge.task_group import open_asyncio_background
from actors._calls.any_loop import Bridge

BRIDGE = Bridge(AsyncioCaller, open_actor_loop, open_asyncio_background, BACKGROUND_HOST)
