from runtime.base._failure_count import FailureCount


def test_attempts_that_began_together_count_once():
    failures = FailureCount()
    for expected in 1, 2:
        began_at = failures.count
        for _ in range(5):
            failures.add(began_at)
        assert (failures.count, failures.earlier) == (expected, expected - 1)


def test_a_slow_failure_does_not_bring_back_a_count_that_a_success_has_reset():
    failures = FailureCount(2)
    began_at = failures.count
    failures.reset()
    failures.add(began_at)
    assert failures.count == 1


def test_a_death_after_a_healthy_run_starts_afresh():
    failures = FailureCount()
    counts = []
    for seconds_run in 1, 1, 60, 1:
        failures.add_death(seconds_run)
        counts.append(failures.count)
    assert counts == [1, 2, 1, 2]
