"""Scripts that open a private cluster, and define their actors in `__main__`."""

import signal

from tests.clusters import is_alive
from tests.e2e.shell import wait_until

UNGUARDED = """
import sys
from dataclasses import dataclass

import trio

import actors
import runtime

@dataclass
class Greeting:
    text: str

class Greeter(actors.Actor):
    async def greet(self, name: str) -> Greeting:
        return Greeting(f"hello {name}")

async def main():
    async with runtime.open_cluster() as cluster:
        greeter = await cluster.spawn(Greeter)
        assert await greeter.greet("you") == Greeting("hello you")
        print("greeted", flush=True)
        if "--stay" in sys.argv:
            await trio.sleep_forever()

trio.run(main)
"""
GUARDED = UNGUARDED.replace("trio.run(main)", 'if __name__ == "__main__":\n    trio.run(main)')


def run_script(shell, source, *arguments):
    (shell.folder / "script.py").write_text(source)
    return shell.python("script.py", *arguments)


def test_a_class_in_the_script_works_under_the_guard(shell):
    job = run_script(shell, GUARDED)
    assert job.succeeds() == "greeted\n"
    assert job.errors == ""
    assert not any(shell.temporary.iterdir())


def test_without_the_guard_the_error_names_it(shell):
    job = run_script(shell, UNGUARDED)
    assert job.wait() == 1
    assert 'under `if __name__ == "__main__":`' in job.errors


def test_ctrl_c_leaves_nothing(shell):
    job = run_script(shell, GUARDED, "--stay")
    job.wait_for("greeted")
    processes = job.descendants()
    job.ctrl_c()
    assert job.wait() == -signal.SIGINT
    assert not any(is_alive(each.pid) for each in processes)
    assert not any(shell.temporary.iterdir())


def test_sigkill_leaves_nothing(shell):
    job = run_script(shell, GUARDED, "--stay")
    job.wait_for("greeted")
    processes = job.descendants()
    job.process.kill()
    wait_until(lambda: not any(is_alive(each.pid) for each in processes))
    assert not any(shell.temporary.iterdir())
