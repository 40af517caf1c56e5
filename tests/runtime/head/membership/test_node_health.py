"""The pure decision to set a node aside and to take it back."""

from runtime.head.membership._node_health import NodeHealth


def pauses(health, now, *findings):
    """Probe on time. Return the pause before each probe, and the time of the last."""
    found = []
    for problem in findings:
        found.append(health.next_probe - now)
        health.probed(problem, now := health.next_probe)
    return found, now


def test_probes_slow_down_and_two_in_a_row_must_pass():
    health = NodeHealth()
    assert [health.start_failed("no memory", 0), health.start_failed("no memory", 0.1)] == [True, False]
    found, now = pauses(health, 0, "a", "b", "c", "d", "e", None, "no disk", None)
    assert (found, health.problem) == ([0.5, 1, 2, 4, 8, 10, 10, 10], "no disk")
    assert health.probed(None, now + 10)
    assert health.problem is None


def test_a_relapse_waits_longer_and_is_forgotten_in_the_end():
    health, now, firsts = NodeHealth(), 0, []
    for well_for in 0, 1, 1, 100:
        now += well_for
        assert health.start_failed("no memory", now)
        (first, _), now = pauses(health, now, None, None)
        firsts.append(first)
    assert firsts == [0.5, 1, 2, 0.5]
