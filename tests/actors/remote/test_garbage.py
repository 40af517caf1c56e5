"""What a peer's death sets off must not wait for the garbage collector, as hundreds may die at once."""

import gc
import socket

import pytest
import trio
import trio.testing

import actors
from actors._transport.network import TcpNetwork


async def fail_beside_a_task():
    async with actors.open_background() as nursery:
        await nursery.start(wait_forever)
        raise ConnectionRefusedError


async def wait_forever(task_status):
    task_status.started()
    await trio.sleep_forever()


async def dial_a_closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        await TcpNetwork().connect(f"ws://127.0.0.1:{closed.getsockname()[1]}")


def count_errors():
    return sum(type(each) is ConnectionRefusedError for each in gc.get_objects())


@pytest.mark.parametrize("fail", [fail_beside_a_task, dial_a_closed_port])
async def test_an_error_is_freed_without_a_collection(fail):
    gc.disable()
    try:
        before = count_errors()
        try:
            await fail()
        except ConnectionRefusedError:
            assert count_errors() > before
        await trio.testing.wait_all_tasks_blocked()
        assert count_errors() == before
    finally:
        gc.enable()
