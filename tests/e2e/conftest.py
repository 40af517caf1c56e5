import os
from pathlib import Path

import pytest

from actors.testing import check_process_leaks
from tests.e2e.shell import open_shell


@pytest.fixture
def shell(tmp_path, no_leaks):
    with open_shell(tmp_path / "shell") as opened:
        yield opened


@pytest.fixture
def other_shell(tmp_path, shell):
    """As if on another machine."""
    with open_shell(tmp_path / "other-shell") as opened:
        yield opened


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A shell whose cluster is running, for the tests that leave it as they found it."""
    with check_process_leaks(), open_shell(tmp_path_factory.mktemp("running")) as opened:
        opened.start("--cpus", "3", "--resources", '{"GPU": 2}')
        yield opened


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
