from tests.e2e.conftest import running, shell

__all__ = ["running", "shell"]
