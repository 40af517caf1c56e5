import os

import pytest


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch):
    for name in list(os.environ):
        if name.startswith("KUBE") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
