"""`runtime job`."""

import json
import re

from tests.e2e.shell import CHECKOUT


def test_a_waiting_submitter_gets_the_output_as_text_and_the_exit_code(shared_home, command):
    script = r"printf '%s\r\n\033[2J\377' ${#SECRET}; exit 42"
    code, output, errors = command("job", "submit", "--env", "SECRET=hunter2", "sh", "-c", script)
    assert (code, output) == (42, "7\n\\x1b[2J\\xff\n")
    id = re.search(r"Error: job (\w+) failed: process exited with code 42", errors)[1]
    assert command("job", "logs", id[:8]) == (0, output, "")
    assert command("job", "stop", id)[1] == f"Job {id} had failed.\n"

    views = [
        command("job", *each, *json)[1] for each in (["list"], ["status", id]) for json in ([], ["--json"])
    ]
    assert "hunter2" not in "".join(views)
    assert re.search(rf"{id} +failed +42 +1/1 ", views[0])
    assert re.search(r"Variables +SECRET\n", views[2])
    assert (status := json.loads(views[3])) in json.loads(views[1])
    assert status.keys() <= set(re.findall(r"`(\w+)`", (CHECKOUT / "docs/guides/jobs.md").read_text()))


def test_it_outlives_its_submitter(shared_home, shell, command):
    script = "echo started; while [ ! -e go ]; do sleep 0.05; done; echo finished"
    submitter = shell.runtime("job", "submit", "sh", "-c", script, RUNTIME_HOME=str(shared_home))
    submitter.wait_for("started")
    submitter.ctrl_c()
    code = submitter.wait()
    (shell.folder / "go").touch()
    assert code == 130
    id = re.search(r"runtime job stop (\w+)", submitter.errors)[1]
    assert command("job", "logs", "-f", id)[1] == "started\nfinished\n"


def test_mistakes_have_their_own_exit_codes(shared_home, command, monkeypatch):
    before = command("job", "list", "--json")
    assert command("job", "submit")[0] == 2
    assert command("job", "submit", "--resources", '{"GPU": 1.5}', "true")[0] == 2
    assert command("job", "logs", "ghost")[0] == 6
    code, _, errors = command("job", "submit", "--no-wait", "--resources", '{"TPU": 1}', "true")
    assert (code, "1 TPU" in errors) == (8, True)
    assert command("job", "list", "--json") == before
    monkeypatch.setenv("RUNTIME_TOKEN", "wrong")
    assert command("job", "list")[0] == 5
