"""The thread of a view whose dialect is not quick."""

from contextlib import nullcontext

from essessey_sync.dialects import Html
from essessey_sync.dialects.translation import Form
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.hub.view import View
from tests.support.turns import published, rich_turn
from tests.support.waiting import wait_until


def test_a_wake_up_for_an_event_that_is_translated_already_does_not_end_the_view():
    source, events = TurnLog("t"), published(rich_turn)
    view = View(source, Form(Html()), nullcontext)
    view.catch_up()
    source.extend(events[:5], final=False)
    wait_until(lambda: view.log.events and source._watchers, interval=0.001)
    source.notify()  # As a writer does who was slower to tell of an event than the view to find it.
    wait_until(lambda: source._watchers, timeout=10)
    source.extend(events[5:], final=True)
    wait_until(lambda: view.log.ended)
    assert view.log.events[-1].event == "done"
