"""The `runtime` command."""

from runtime.cli._main import main

__all__ = ["main"]
