"""When the supervisor starts a daemon again."""

from runtime.launch._supervisor import Restarts


def test_a_crash_loop_backs_off_and_a_healthy_run_is_forgiven():
    restarts = Restarts()
    delays = [restarts.delay_after(0.5) for _ in range(100)]
    assert delays[0] == 0
    assert delays[:10] == sorted(set(delays[:10]))
    assert 20 < min(delays[20:]) <= max(delays) <= 30
    assert restarts.delay_after(60) == 0


def test_it_gives_up_on_a_daemon_that_never_gets_ready_after_about_ten_minutes():
    restarts = Restarts()
    *delays, last = (restarts.delay_after(None) for _ in range(30))
    assert last is None
    assert 400 < sum(delays) < 700
