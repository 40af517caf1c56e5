import os
from pathlib import Path

import pytest

from actors.wire import registrations
from tests.clusters import rig_in_thread


def pytest_collection_modifyitems(items):
    """The storm is long and mostly waits, so others should be left to run beside it."""
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/actors/", "tests/storms/")))


@pytest.fixture(autouse=True)
def runtime_home(tmp_path, monkeypatch):
    """No test sees the cluster of whoever runs the tests."""
    home = tmp_path / "runtime-home"
    monkeypatch.setenv("RUNTIME_HOME", str(home))
    for name in "ADDRESS", "TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY":
        monkeypatch.delenv(f"RUNTIME_{name}", raising=False)
    return home


@pytest.fixture(autouse=True)
def forget_registrations():
    """A test's `register_type` and `allow_pickle` would otherwise reach the workers of later tests."""
    yield
    if registrations.types or registrations.pickled:
        registrations.types.clear()
        registrations.by_class.clear()
        registrations.pickled.clear()
        registrations.note_change()


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """One cluster of two nodes, for the tests that break neither."""
    path = tmp_path_factory.mktemp("shared-cluster")
    with rig_in_thread(path, {"CPU": 4, "left": 100}, {"CPU": 4, "right": 100}) as rig:
        yield rig


@pytest.fixture
async def cluster(shared_cluster, no_leaks):
    """A connection of this test's own. Its deployments are removed afterwards, and nothing may be left."""
    async with shared_cluster.connect() as connected:
        yield connected
        for deployment in (await connected.status()).deployments:
            await connected.undeploy(deployment.name)


def download(model, *files):
    """The folder that holds these files of a model."""
    import huggingface_hub

    try:
        paths = [huggingface_hub.hf_hub_download(model, file) for file in files]
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot get {model} from Hugging Face: {error}")
    finally:
        huggingface_hub.close_session()
    return Path(paths[0].removesuffix(files[0]))


@pytest.fixture(scope="session")
def embedding_model():
    return download("Xenova/all-MiniLM-L6-v2", "tokenizer.json", "onnx/model.onnx")


@pytest.fixture(scope="session")
def language_model():
    return download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", "tokenizer.json", "model.safetensors"
    )
