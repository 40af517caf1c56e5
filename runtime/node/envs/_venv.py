"""Building a virtual environment with uv, as a layer over the node's own packages.

While uv works, the environment holds a stub for each of the node's packages, the framework among them.
So uv resolves against them, fetches only what is missing or has to differ, and never touches the originals.
"""

import os
import re
import shlex
import signal
import site
import subprocess
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from venv import EnvBuilder

import trio
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from uv import find_uv_bin

from actors.wire import EARLIER_RELEASES, open_nursery
from runtime.base._errors import EnvSetupFailed, InstallerKilled
from runtime.base._pip_settings import plan_installation
from runtime.base._secrets import VARIABLE, credentials_in, redact
from runtime.base.logs._lines import LineSplitter
from runtime.model._env_layout import NODE_PTH, packages_of, python_of
from runtime.node.envs._origins import cite_origins
from runtime.node.envs._protocol import FRAMEWORK_FOLDER, Request, node_distributions
from runtime.node.fork._protocol import kill_group

_FRAMEWORK = "trio-actors"
_FRAMEWORK_PIN = re.compile(r"(?i)^(trio[-_.]actors\s*(?:\[.*?\])?\s*)([=<>!~][^;]*?)(?=\s*(;| --|$))")
_EXPLANATION_LINES = 60
_SUMMARY_LENGTH = 500
_NOISE = re.compile(r"Using Python .* environment at|\s*$")


async def build_venv(request: Request, draft: Path, say: Callable[[str], None]) -> Path:
    """Build a relocatable environment in `draft`, and return it. Raises `EnvSetupFailed` or `OSError`."""
    packages, venv = request.packages, draft / "venv"
    files = Path(request.wheels or draft)
    # uv takes other relative paths from its current directory, but these from the file that names them.
    requirements = [
        line.replace("--find-links ./", f"--find-links {files.as_uri()}/") for line in packages.requirements
    ]
    plan = plan_installation(requirements, os.environ, packages.variables, draft)
    written = " ".join([*plan.lines, *packages.constraints, *plan.variables.values()])
    filled_in_here = [plan.variables.get(name, "") for name in VARIABLE.findall(written)]
    secrets = {*packages.variables.values(), *packages.secrets, *filled_in_here, *credentials_in(written)}
    copies: dict[str, Sequence[str]] = {}

    async def run_uv(variables: dict[str, str], *args: str | Path) -> None:
        try:
            await _run_uv(plan.variables | variables, files, secrets, say, *args)
        except EnvSetupFailed as error:
            raise EnvSetupFailed(cite_origins(str(error), packages, copies)) from None

    await trio.to_thread.run_sync(_create, venv)
    stubs = await trio.to_thread.run_sync(_add_stubs, packages_of(venv))
    version = (
        stubs[_FRAMEWORK].name.removesuffix(".dist-info").partition("-")[2] if _FRAMEWORK in stubs else ""
    )
    install: list[str | Path] = ["pip", "install", "--python", python_of(venv)]
    for option, lines in ("--requirements", plan.lines), ("--constraints", packages.constraints):
        if lines:
            lines = [_accept_release(line, version) for line in lines] if version else lines
            (file := draft / f"flattened-{option[2:]}.txt").write_text("\n".join(lines), "utf-8")
            copies[file.name] = lines
            install += [option, file]
    await run_uv({"UV_REQUIRE_HASHES": "1"} if packages.require_hashes else {}, *install)
    left = await trio.to_thread.run_sync(_still_stubs, stubs)
    # The framework's requirements can be unmet only if uv replaced one of the node's packages.
    # Naming them from the start would make every build ask the index about each.
    if version and left != stubs:
        try:
            # The framework has no hash. The hashes that are given are still checked.
            await run_uv({"UV_REQUIRE_HASHES": "0"}, *install, f"{_FRAMEWORK}=={version}")
        except EnvSetupFailed as error:
            problem = f"its packages must also suit {_FRAMEWORK}, which runs in it. {error}"
            raise EnvSetupFailed(problem) from None
        left = await trio.to_thread.run_sync(_still_stubs, left)
    await trio.to_thread.run_sync(_set_aside, list(left.values()), draft / "stubs")
    await trio.to_thread.run_sync(_expose_node_packages, venv)
    return venv


def _accept_release(line: str, version: str) -> str:
    """Move a pin of an earlier release of the framework to the node's, so that it outlives an upgrade."""
    if pin := _FRAMEWORK_PIN.match(line):
        with suppress(InvalidSpecifier):
            if any(release in SpecifierSet(pin[2]) for release in EARLIER_RELEASES):
                return f"{pin[1]}=={version}{line[pin.end() :]}"
    return line


async def _run_uv(
    variables: dict[str, str], folder: Path, secrets: set[str], say: Callable[[str], None], *args: str | Path
) -> None:
    last_lines: deque[str] = deque(maxlen=_EXPLANATION_LINES)

    def add(lines: list[str]) -> None:
        for line in lines:
            if not _NOISE.match(line):
                last_lines.append(redact(line, secrets))
                say(last_lines[-1])

    process = await trio.lowlevel.open_process(
        [find_uv_bin(), "--color", "never", "--no-progress", *args],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        # Turn off wrapping, which could split a secret over two lines and so escape redaction.
        env=variables | {"UV_NO_WRAP": "1"},
        process_group=0,
    )
    assert process.stdout is not None
    try:
        async with open_nursery() as nursery:
            nursery.start_soon(_end_group_after, process)
            splitter = LineSplitter()
            async for data in process.stdout:
                add(splitter.feed(bytes(data)))
            add(splitter.finish())
    finally:
        await trio.aclose_forcefully(process.stdout)
    if process.returncode in (-signal.SIGKILL, -signal.SIGTERM):
        raise InstallerKilled(f"the installer was killed by signal {-process.returncode}")
    if process.returncode != 0:
        raise EnvSetupFailed(_explain(list(last_lines)) or f"uv ended with code {process.returncode}")


def _explain(lines: list[str]) -> str:
    """Summarize uv's error. The summary is the first line, because commands and the status show only that."""
    start = next((number for number, line in enumerate(lines) if line.startswith("error")), 0)
    whole = " ".join(" ".join(lines[start:]).split()).removeprefix("error: ").replace(" cause: ", ": ")
    if len(whole) <= _SUMMARY_LENGTH:
        return whole
    half = _SUMMARY_LENGTH // 2
    return "\n".join([f"{whole[:half]} ... {whole[-half:]}", *lines[start:]])


async def _end_group_after(process: trio.Process) -> None:
    """Kill uv's process group when uv ends, or its compilers would hold its output open."""
    try:
        await process.wait()
    finally:
        kill_group(process.pid)
        with trio.move_on_after(5, shield=True):
            await process.wait()


def _create(venv: Path) -> None:
    """Create an empty environment. `uv venv` is slower, as it starts an interpreter to inspect it."""
    builder = EnvBuilder(symlinks=True)
    context = builder.ensure_directories(str(venv))
    builder.create_configuration(context)
    builder.setup_python(context)
    with (venv / "pyvenv.cfg").open("a") as file:
        file.write("relocatable = true\n")  # so that the commands that uv writes survive the move


def _add_stubs(folder: Path) -> dict[str, Path]:
    stubs: dict[str, Path] = {}
    for original in node_distributions():
        name = re.sub(r"[_.]+", "-", original.name.partition("-")[0]).lower()
        if name not in stubs and "-" in original.stem and (original / "METADATA").is_file():
            stubs[name] = stub = folder / original.name
            stub.mkdir()
            (stub / "METADATA").symlink_to(original.absolute() / "METADATA")
            (stub / "RECORD").write_text(f"{stub.name}/METADATA,,\n{stub.name}/RECORD,,\n")
    return stubs


def _still_stubs(stubs: dict[str, Path]) -> dict[str, Path]:
    return {
        name: stub
        for name, stub in stubs.items()
        if os.path.islink(f"{stub}/METADATA") and not os.path.exists(f"{stub}/WHEEL")
    }


def _set_aside(stubs: list[Path], folder: Path) -> None:
    """Move the stubs out, to be deleted later with the draft. Deleting can take longer than installing."""
    folder.mkdir()
    for stub in stubs:
        os.rename(stub, f"{folder}/{stub.name}")


def _expose_node_packages(venv: Path) -> None:
    # `addsitedir` follows the node's own .pth files, and so finds what is installed there as editable.
    sites = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    named = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    (packages_of(venv) / NODE_PTH).write_text(
        f"import site, sys; sys.path.extend({named!a}); list(map(site.addsitedir, {sites!a})); "
        f"{FRAMEWORK_FOLDER!a} in sys.path or sys.path.append({FRAMEWORK_FOLDER!a})\n"
    )
    _wrap_node_commands(venv / "bin")


def _wrap_node_commands(folder: Path) -> None:
    """Make the node's Python commands, such as pytest, run with this environment's packages."""
    interpreter = os.fsencode(Path(sys.executable).with_name("python"))
    for command in Path(sysconfig.get_path("scripts")).glob("*"):
        if command.is_file() and os.access(command, os.R_OK) and not (folder / command.name).exists():
            with command.open("rb") as file:
                start = file.read(512)
            if start.startswith(b"#!") and interpreter in start:
                wrapper = f'#!/bin/sh\nexec "${{0%/*}}/python" {shlex.quote(str(command))} "$@"\n'
                (folder / command.name).write_bytes(os.fsencode(wrapper))
                (folder / command.name).chmod(0o755)
