import os
import shutil

import pytest

from tests.kubernetes.control_plane import PODS, open_control_plane


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch):
    for name in list(os.environ):
        if name.startswith("KUBE") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    if missing := [
        name for name in ("etcd", "kube-apiserver", "kube-controller-manager") if not shutil.which(name)
    ]:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{' and '.join(missing)} must be on PATH; see docs/reference/pods.md")
    with open_control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture
def plane(control_plane, no_leaks):
    yield control_plane
    control_plane.request("DELETE", PODS, {"gracePeriodSeconds": 0}).raise_for_status()
