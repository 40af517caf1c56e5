import math
import os
import time

import actors
import runtime


class Trainer(actors.Actor):
    async def kind(self) -> str:
        return type(self).__name__


class Special(Trainer):
    async def extra(self) -> int:
        return 1

    async def wait(self, timeout: float = 0) -> float:
        return timeout


def sleep_after_noting_pid(file):
    file.write_text(str(os.getpid()))
    time.sleep(600)


def sum_of_roots(numbers):
    futures = [runtime.sync.current_cluster().submit(math.sqrt, each) for each in numbers]
    return sum(each.result() for each in futures)
