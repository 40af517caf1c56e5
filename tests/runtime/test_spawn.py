import os

import actors


class A(actors.Actor):
    async def pid(self) -> int:
        return os.getpid()


async def test_an_actor_gets_a_process_of_its_own(cluster):
    assert await (await cluster.spawn(A)).pid() != os.getpid()
