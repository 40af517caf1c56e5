"""The upgrade of a connection to a WebSocket."""

import pytest
import trio
import trio.testing

from actors._transport.framing import ConnectionBroken
from actors._transport.websocket import open_websocket


async def test_a_dial_that_a_dying_process_accepted_fails_at_once(autojump_clock):
    ours, theirs = trio.testing.memory_stream_pair()

    async def reset():
        raise trio.BrokenResourceError

    ours.send_stream.send_all_hook = reset
    await theirs.aclose()
    with pytest.raises(ConnectionBroken):
        async with open_websocket(ours, "ws://127.0.0.1:1", deadline=5):
            pass
    assert trio.current_time() == 0
