"""Actors and functions that report on the environment that they run in."""

import importlib
import os
import subprocess

import actors
import runtime

SEEN_AT_IMPORT = os.environ.get("SEEN_AT_IMPORT")


def evaluate(expression: str, module: str = "os"):
    return eval(expression, {**globals(), module: importlib.import_module(module)})


def shell(command: str) -> str:
    return subprocess.check_output(command, shell=True, text=True).strip()


class Fussy(actors.Actor):
    def __init__(self) -> None:
        int(os.environ["KEY"])


class Probe(actors.Actor):
    async def evaluate(self, expression: str, module: str = "os"):
        return evaluate(expression, module)

    async def ask_child(self, options: dict | None, expression: str, module: str = "os"):
        env = None if options is None else runtime.Env(**options)
        return await runtime.current_cluster().run(evaluate, expression, module, env=env)

    async def ask_child_of_new_connection(self, expression: str):
        async with runtime.connect() as cluster:
            return await cluster.run(evaluate, expression)
