"""The pacer's decisions, on a clock that the tests move."""

import pytest

from essessey_sync.gunicorn.pacer import Pacer


class Turn:
    def __init__(self):
        self.has_news, self.deliveries = True, []

    def has_undelivered(self):
        return self.has_news

    def deliver(self, *, watch):
        self.has_news = False
        self.deliveries.append("watched" if watch else "polled")


class Bench:
    def __init__(self):
        self.now, self.wakes = 100.0, []
        self.pacer = Pacer(lambda: self.wakes.append(self.now), lambda: self.now)

    def round(self, deferred=(), active=(), after=0.021):
        self.now += after
        for turn in (*deferred, *active):
            turn.has_news = True
        for turn in deferred:
            self.pacer.defer(turn)
        return self.pacer.run_round()


@pytest.fixture
def bench():
    return Bench()


def test_only_an_event_that_comes_hard_on_a_write_is_deferred(bench):
    assert not bench.pacer.is_busy()
    bench.pacer.wrote()
    assert bench.pacer.is_busy()
    bench.now += 0.001
    assert not bench.pacer.is_busy()


def test_one_turn_is_delivered_at_once_and_its_next_events_do_not_wake_the_pump(bench):
    turn = Turn()
    assert bench.round([turn]) <= 0.001
    bench.round([turn], after=0.0001)
    assert (turn.deliveries, len(bench.wakes)) == (["watched"], 1)
    bench.round()
    assert bench.round() is None
    assert turn.deliveries == ["watched", "polled", "watched"]


@pytest.mark.parametrize(("count", "pause"), [(2, 0.002), (7, 0.007), (500, 0.010)])
def test_the_pause_grows_with_the_active_turns_up_to_10_ms(bench, count, pause):
    turns = [Turn() for _ in range(count)]
    assert bench.round(turns) == pytest.approx(pause)
    bench.wakes.clear()
    assert bench.round(turns, after=pause / 2) == pytest.approx(pause / 2)
    assert bench.pacer.is_busy()
    assert (bench.wakes, turns[0].deliveries) == ([], ["watched"])


def test_polled_turns_are_watched_again_once_the_load_is_gone(bench):
    turns = [Turn() for _ in range(3)]
    bench.round(turns)
    bench.round(turns)
    bench.round(active=turns)
    assert bench.round() is None
    assert turns[1].deliveries == ["watched", "polled", "polled", "watched"]
    assert not bench.pacer.is_busy()


def test_a_turn_that_falls_quiet_under_load_is_not_polled_for_ever(bench):
    quiet, *busy = turns = [Turn() for _ in range(3)]
    bench.round(turns)
    bench.round(turns)
    bench.round(active=busy, after=1)
    assert quiet.deliveries == ["watched", "polled", "watched"]
