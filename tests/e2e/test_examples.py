"""Every example, run as its reader would run it."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.shell import EXAMPLES, post


def check_main_job(output):
    near, far = map(float, re.findall(r"^ +(-?\d\.\d\d)  ", output, re.MULTILINE))
    assert near > 0.5 > 0.2 > far
    assert re.search(r"Replica \d+ replaced it", output)
    assert re.search(r"[1-9]\d* requests answered, 0 failed", output)


def test_first_actor(shell):
    results = "  10 + 5 = 15\n  refused: a counter only goes up\n  history: [10, 15]\n"
    output = shell.python(EXAMPLES / "first_actor.py").succeeds()
    assert output == f"In this process:\n{results}In a worker process:\n{results}"


def test_supervision(shell):
    output = shell.python(EXAMPLES / "supervision.py").succeeds()
    assert [line.strip() if line[0] == " " else line.split(":")[0] for line in output.splitlines()] == [
        *("Start", "service started", "connection opened"),
        *("Restart", "connection closed", "connection opened", "answer: 42"),
        *("Escalation", "connection closed", "service started", "connection opened", "answer: 42"),
        "the old service crashed with TooManyRestarts",
        *("Cancellation", "query cancelled", "answer: 42"),
        *("Stop", "connection closed"),
    ]


def test_search_finds_the_model_that_scikit_learn_finds_alone(shell):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV, train_test_split
    from sklearn.svm import SVC

    job = shell.python(EXAMPLES / "search.py")
    images, test_images, labels, test_labels = train_test_split(*load_digits(return_X_y=True), random_state=0)
    search = GridSearchCV(SVC(), {"C": [0.1, 10], "gamma": [0.0001, 0.001, 0.01]}, cv=3).fit(images, labels)
    expected = 6, *search.best_params_.values(), search.best_score_, search.score(test_images, test_labels)
    assert list(map(float, re.findall(r"\d[\d.]*", job.succeeds()))) == pytest.approx(expected, abs=1e-4)


def test_pipeline(shell):
    output = shell.python(EXAMPLES / "pipeline.py").succeeds()
    assert output == "Through a handle: {'it': 3, 'let': 2}\nOver HTTP: {'it': 3, 'let': 2}\n"


def test_map_reduce(shell):
    output = shell.python(EXAMPLES / "map_reduce.py").succeeds()
    counts = re.findall(r"^(?:east|north|south|west) +\d+ +(\d+)", output, re.MULTILINE)
    assert (len(counts), sum(map(int, counts))) == (4, 200_000)
    assert output.endswith("The same as in one process: True\n")


def test_embed_from_a_folder_keeps_serving(shell, embedding_model):
    job = shell.python(
        EXAMPLES / "embed.py", "--model", embedding_model, "--keep-serving", HF_HUB_OFFLINE="1"
    )
    job.wait_for("curl ")
    check_main_job(job.output)
    url, body = re.search(r"curl (\S+) -d '(.*)'", job.output).groups()
    assert len(post(url, json.loads(body))) == 384
    job.ctrl_c()
    job.succeeds()


def test_embed_by_name_under_runtime_serve(shell, embedding_model):
    options = "--replicas", "2", "--route", "/embed", "--http-port", "0"
    job = shell.runtime("serve", f"{EXAMPLES / 'embed.py'}:Embedder", *options)
    job.wait_for("/embed/embed")
    url = re.search(r"POST (\S+)", job.output)[1]
    sentences = [
        "The cat sat on the mat.",
        "A kitten rests on a rug.",
        "Stocks fell.",
        "",
        "\ud83d",
        "a " * 9000,
    ]
    with ThreadPoolExecutor(len(sentences)) as threads:
        vectors = list(threads.map(lambda sentence: post(url, sentence), sentences))

    assert [math.hypot(*each) for each in vectors] == pytest.approx([1] * len(sentences))
    assert math.dist(vectors[0], vectors[1]) < math.dist(vectors[0], vectors[2])
    # The padding that a batch brings must not change a vector.
    assert post(url, sentences[0]) == pytest.approx(vectors[0], abs=1e-5)
    job.ctrl_c()
    job.succeeds()


def test_embed_says_what_is_missing(shell):
    assert "Cannot get the model" in shell.python(EXAMPLES / "embed.py", "--model", shell.folder).fails()
    (shell.folder / "huggingface_hub.py").write_text("raise ModuleNotFoundError('no such module')")
    assert "pip install '.[embed]'" in shell.python(EXAMPLES / "embed.py", PYTHONPATH=".").fails()


def test_embed_corpus(shell, embedding_model):
    passages = [f"Invoice {number} is overdue." for number in range(100)] + ["February has 29 days."]
    (corpus := shell.folder / "corpus.txt").write_text("\n".join(passages))
    job = shell.python(EXAMPLES / "embed_corpus.py", "--corpus", corpus, "--model", embedding_model)
    assert re.search(r"Embedded 101 passages on [1-3] launched nodes.*\n.*February", job.succeeds())
