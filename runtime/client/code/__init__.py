"""Getting the user's code to a worker: by import path, with the project's own modules in a bundle."""

from runtime.client.code._capture import capture
from runtime.client.code._guard import check_not_loading_script
from runtime.client.code._load import load
from runtime.client.code._target import TargetError, import_target
from runtime.model._bundle import EXECUTABLES_FILE, Bundle, CodePath, bundle_of, unpack

__all__ = [
    "EXECUTABLES_FILE",
    "Bundle",
    "CodePath",
    "TargetError",
    "bundle_of",
    "capture",
    "check_not_loading_script",
    "import_target",
    "load",
    "unpack",
]
