"""Digests of a replica's code and values, from which the head tells whether a deploy changes them."""

import ast
import re
from inspect import Signature

from actors.wire import digest_of_arguments, digest_of_pickle
from runtime.client.code._sources import parse
from runtime.model._bundle import DEFINITIONS_FILE, Bundle, digest_of
from runtime.model._env_spec import digest_of as digest_of_data
from runtime.model._specs import Program

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
_GUARD = "__name__ == '__main__'"
_SETS_A_PREFERENCE = re.compile(rb"logg|warnings|setLevel|decimal|recursionlimit|start_method")
"""Workers copy these settings from their creator, and nothing else records a change to one."""


def digest_parts(program: Program, bundle: Bundle | None, constructor: Signature) -> dict[str, str | None]:
    """The names are shown to users, in the list of what a deploy changes."""
    code, snapshot, registered = program.code.bundle, program.snapshot, program.registered
    if bundle is not None and (definitions := bundle.files.get(DEFINITIONS_FILE)):
        code = digest_of(bundle.files | {DEFINITIONS_FILE: _digest_code(definitions).encode()})
    elif bundle is not None and (script := program.code.script) is not None:
        code = digest_of(bundle.files | {script: _without_launcher(bundle.files[script])})
    values = sorted((name, _digest_code(data)) for name, data in snapshot.globals.items()) if snapshot else []
    types = [
        (each.name, _digest_code(each.functions), each.subclasses, each.replaces_another)
        for each in (registered.types if registered else ())
    ]
    libraries = program.creator.preferences.libraries
    settings = sorted((group, *each) for group, changed in libraries.items() for each in changed.items())
    return {
        "code": code,
        "arguments": digest_of_arguments(program.arguments, constructor) if program.arguments else None,
        "globals": digest_of_data(values, sorted(snapshot.variables.items()) if snapshot else []),
        "registered types": digest_of_data(types, registered.pickled) if registered else None,
        "libraries' settings": digest_of_data(settings) if settings else None,
    }


def _digest_code(data: bytes) -> str:
    """The first line of pickled code names the version of Python."""
    python, _, pickled = data.partition(b"\n")
    return python.decode() + digest_of_pickle(pickled)


def _without_launcher(source: bytes) -> bytes:
    """Leave out a script's `if __name__ == "__main__":` block, and the `main` that only that block calls.

    No replica runs them, and what they pass to one has its own digest. So editing `user_config` or `replicas`
    in the script that defines the class restarts nothing.
    """
    body = parse(source).body
    guards = [
        node
        for node in body
        if isinstance(node, ast.If) and ast.unparse(node.test) == _GUARD and not node.orelse
        if not any(isinstance(each, _DEFINITIONS) for each in ast.walk(node))
    ]
    calls = [each for node in guards for each in ast.walk(node) if isinstance(each, ast.Call)]
    started = [each.args[0] if each.args and _is_run(each.func) else each.func for each in calls]
    mentioned = {
        each.id if isinstance(each, ast.Name) else each.value
        for node in body
        for each in ast.walk(node)
        if isinstance(each, ast.Name | ast.Constant) and each not in started
    }
    launchers = {each.id for each in started if isinstance(each, ast.Name)} - mentioned
    functions = [
        node
        for node in body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.decorator_list
        if node.name in launchers
    ]
    spans = [range(node.lineno, (node.end_lineno or 0) + 1) for node in (*guards, *functions)]
    return b"\n".join(
        line
        for number, line in enumerate(source.splitlines(), 1)
        if not any(number in span for span in spans) or _SETS_A_PREFERENCE.search(line)
    )


def _is_run(function: ast.expr) -> bool:
    return ast.unparse(function) in ("trio.run", "anyio.run")
