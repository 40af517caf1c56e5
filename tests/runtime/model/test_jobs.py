"""The rules for a job's next state, and for its output on the way to the head."""

import pytest

from actors import Killed, NodeLost, Stopped
from runtime.model._jobs import JobRecord, JobStatus, Output, after_attempt, note_exit
from runtime.model._specs import Exit
from runtime.worker.jobs._spool import Spool

DONE, LOST = Exit(Stopped("itself")), Exit(NodeLost("n"))


@pytest.mark.parametrize(
    ("state", "returncode", "exit", "retries", "stopping", "expected"),
    [
        ("running", 0, DONE, 1, False, ("succeeded", 0, 1, "")),
        ("running", 0, LOST, 1, False, ("succeeded", 0, 1, "")),
        ("running", 3, DONE, 0, False, ("failed", 3, 1, "process exited with code 3")),
        ("running", -9, DONE, 0, False, ("failed", 137, 1, "process ended by signal 9 (Killed)")),
        ("running", 3, DONE, 1, False, ("pending", None, 2, "process exited with code 3")),
        ("running", -15, DONE, 1, True, ("stopped", 143, 1, "")),
        ("running", -15, LOST, 0, False, ("failed", 143, 1, "node n was lost")),
        ("running", None, LOST, 1, False, ("pending", None, 2, "node n was lost")),
        ("running", None, Exit(Killed()), 0, False, ("failed", None, 1, "killed")),
        ("pending", None, LOST, 0, False, ("pending", None, 1, "")),
        ("pending", None, Exit(Killed(), infeasible="no GPU"), 1, False, ("failed", None, 1, "no GPU")),
    ],
)
def test_after_an_attempt(state, returncode, exit, retries, stopping, expected):
    record = JobRecord(JobStatus("a", ["x"], 0.0, state, retries=retries), None, stopping=stopping)
    after = after_attempt(record if returncode is None else note_exit(record, returncode), exit, 5.0)
    status = after.status
    assert (status.state, status.exit_code, status.attempt, status.note) == expected
    assert status.ended_at == (5.0 if status.has_ended else None)
    assert (after.actor != record.actor) == after.needs.wait_for_node == (not status.has_ended)


@pytest.mark.parametrize("size", [1, 2, 5, 100])
async def test_the_token_is_masked_wherever_the_output_is_cut(size):
    spool, text = Spool("abab1"), b"x abab1abab1 ababab1 aba"
    for start in range(0, len(text), size):
        spool.write(text[start : start + size])
    spool.close()
    assert await spool.take() == Output(0, b"x [token][token] ab[token] aba")
    assert await spool.take() is None


async def test_a_full_spool_drops_its_oldest_bytes():
    spool = Spool("token", limit=4)
    spool.write(b"0123456789")
    assert await spool.take() == Output(6, b"6789")
