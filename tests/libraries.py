"""Libraries that the tests use and that the `dev` extra does not install."""

import importlib.util
import os

import pytest

# `.ci/run` installs a CPU build of torch. Import it inside the test, because importing it takes seconds.
needs_torch = pytest.mark.skipif(
    importlib.util.find_spec("torch") is None and not os.environ.get("CI"),
    reason="needs torch, whose build on PyPI is too large for the dev extra",
)
