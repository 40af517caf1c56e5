"""Saying what to change, for the errors that code raises only because it runs in a worker."""

import os
import sys
from pathlib import Path

_INSTALL = "Install it on every node, or pass env=runtime.Env(pip=[...])."
_SEND_FILES = "Send it with env=runtime.Env(working_dir=...), or keep it where every node can read it."


def advise(error: BaseException, code: str | None, folder: str | None) -> str | None:
    """`code` is the folder of the worker's bundle, and `folder` is its creator's working directory."""
    cls = type(error)
    if isinstance(error, ModuleNotFoundError):
        if cls.__name__ == "PackageNotFoundError":
            return f"This worker's node does not have the package {error.name}. {_INSTALL}"
        return (
            f"The module {error.name} was not shipped to this worker, and is not installed on its node. Only "
            f"your project's modules are shipped, and only those that an import statement names. {_INSTALL} "
            "For a module of your own, pass env=runtime.Env(py_modules=[...])."
        )
    if isinstance(error, OSError) and (isinstance(error, FileNotFoundError) or error.errno is None):
        if code is not None and code in str(error):
            return (
                "This file was not shipped with your code. Only files of up to 1 MiB inside a package are, "
                "unless they are hidden. Send the package whole with env=runtime.Env(py_modules=[...]), or "
                "the project with env=runtime.Env(working_dir=...)."
            )
        if isinstance(error, FileNotFoundError) and folder is not None and not os.path.isdir(folder):
            return (
                f"This worker's node has no folder {folder}, so it runs in {Path.cwd()}, and your files were "
                f"not shipped. {_SEND_FILES}"
            )
    if cls.__module__ == "sqlite3" and "same thread" in str(error):
        return (
            "A worker imports your modules on one thread, and runs plain tasks and blocking methods on "
            "another. Connect where the connection is used, or pass check_same_thread=False."
        )
    if isinstance(error, ValueError) and "only works in main thread" in str(error):
        return (
            "Plain tasks and blocking methods do not run on a worker's main thread. Make the function "
            "async, or for a time limit, pass timeout= to run or map."
        )
    if isinstance(error, NameError) and error.name and _raised_in_script(error):
        return (
            f'A worker does not run the script\'s `if __name__ == "__main__":` block. If {error.name} is set '
            "there, its value could not be sent: make it where it is used, or pass it as an argument."
        )
    return None


def _raised_in_script(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry is not None and entry.tb_frame.f_globals is vars(sys.modules["__main__"])
