"""Django test cases, which test_django.py runs."""

import contextvars
import threading
from contextlib import suppress
from functools import partial

from django.db import connection, connections, transaction
from django.test import RequestFactory, SimpleTestCase, TestCase, TransactionTestCase
from django.test.utils import override_settings
from django.utils import timezone, translation

from essessey_sync import ConfigurationError, TurnFailed
from essessey_sync.django import DjangoHub, sse_response
from essessey_sync.providers import relay, run_tools
from essessey_sync.testing import read
from tests.apps.django_urls import hub
from tests.providers.hosts import call, chunk
from tests.support.agent import Agent
from tests.support.turns import Gated, error_of, rich_turn
from tests.support.waiting import wait_until


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall()


def count_notes(pub):
    pub.text(str(sql("SELECT count(*) FROM notes")[0][0]))


class InsideTestCase(TestCase):
    @override_settings(ESSESSEY={"EAGER": True})
    def test_an_eager_producer_sees_the_tests_rows_and_leaves_its_connection_open(self):
        sql("CREATE TABLE notes AS SELECT 1 AS n")
        assert hub.start(count_notes, owner=1).snapshot().text == "1"
        assert read(self.client.post("/turn/a?count=2")).text == "0 1 "
        assert read(self.client.get("/turn/a")).text == "0 1 "
        assert self.client.get("/turn/b").status_code == 404
        assert sql("SELECT n FROM notes") == [(1,)]

    @override_settings(ESSESSEY={"EAGER": True})
    def test_an_eager_producers_tools_see_the_tests_rows(self):
        def produce(pub):
            round = relay(pub, [call("{}", "notes", id="c"), chunk("tool_calls")])
            run_tools(pub, round, {"notes": lambda: sql("SELECT n FROM notes")})

        sql("CREATE TABLE notes AS SELECT 1 AS n")
        assert hub.start(produce, owner=1).snapshot().executions[0].result == "[[1]]"

    def test_without_eager_the_first_read_starts_the_producer(self):
        assert read(self.client.post("/turn/c?count=2")).text == "0 1 "


class Transactions(TransactionTestCase):
    def setUp(self):
        sql("CREATE TABLE notes (n)")
        self.addCleanup(sql, "DROP TABLE notes")

    def test_the_producer_starts_at_commit_with_no_reader(self):
        finished, saved = threading.Event(), []

        def save(message):
            saved.append(message.text)
            finished.set()

        with transaction.atomic():
            hub.start(count_notes, owner=1, on_finish=save)
            assert not finished.wait(0.2)
            sql("INSERT INTO notes VALUES (1)")
        assert finished.wait(30)
        assert saved == ["1"]

    def test_a_rollback_fails_the_turn_and_frees_the_stream(self):
        runs = []
        with suppress(KeyError), transaction.atomic():
            turn = hub.start(runs.append, owner=1, stream_id="s")
            raise KeyError
        with self.assertRaisesRegex(TurnFailed, "rolled_back"):
            turn.result(30)
        assert runs == []
        hub.start(rich_turn, owner=1, stream_id="s").result(30)

    def test_a_commit_counts_although_an_earlier_hook_raises(self):
        queued = []
        with self.assertRaises(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            with suppress(KeyError), transaction.atomic():
                undone = hub.start(rich_turn, owner=1)
                raise KeyError
            turn = hub.start(rich_turn, owner=1)
            waiting = hub.create(owner=1, enqueue=queued.append)
        wait_until(lambda: turn.status != "streaming")  # A read would start it.
        assert (turn.status, waiting.status, queued) == ("completed", "streaming", [waiting])
        assert error_of(undone).type == "rolled_back"

    def test_a_rolled_back_approval_is_asked_for_again(self):
        agent = Agent(["refund"], needs_approval=["refund"])
        paused = hub.start(agent, owner=1, stream_id="paused").result(30)
        for options in ({"produce": agent}, {"enqueue": print}):
            with suppress(KeyError), transaction.atomic():
                hub.get("paused", owner=1).proceed(approvals={"refund0": True}, **options)
                raise KeyError
            assert (hub.get("paused", owner=1).snapshot(), agent.runs) == (paused, [])

    def test_a_turn_can_be_recovered_only_once_its_transaction_has_committed(self):
        producer = Gated()
        own = DjangoHub(producer=lambda pub, turn: producer(pub))
        with transaction.atomic():
            turn = own.start(owner=1)
            assert not own.runtime().store.lookup(turn.id).recoverable
        assert producer.waiting.wait(30)
        assert own.runtime().store.lookup(turn.id).recoverable
        producer.open()

    def test_enqueue_waits_for_the_commit(self):
        queued = []
        with transaction.atomic():
            turn = hub.create(owner=1, enqueue=queued.append)
            assert queued == []
        assert queued == [turn]
        assert hub.run(turn.id, rich_turn)

    def test_a_rollback_fails_a_created_turn_at_once(self):
        queued = []
        for enqueue in (queued.append, None):
            with suppress(KeyError), transaction.atomic():
                turn = hub.create(owner=1, stream_id="rolled back", enqueue=enqueue)
                raise KeyError
            assert (turn.snapshot().error.type, queued) == ("rolled_back", [])

    def test_a_broker_that_is_down_at_the_commit_fails_its_turn_and_no_other(self):
        def refuse(turn):
            raise ConnectionError

        with self.assertRaises(ConnectionError), transaction.atomic():
            refused = hub.create(owner=1, enqueue=refuse)
            other = hub.start(rich_turn, owner=1)
        assert refused.snapshot().error.type == "internal_error"
        wait_until(lambda: other.status == "completed")

    def test_the_requests_connection_is_released_before_streaming_and_the_producers_after(self):
        producers = []

        def produce(pub):
            count_notes(pub)
            producers.append(connections["default"])

        response = sse_response(RequestFactory().get("/"), hub.start(produce, owner=1))
        assert connection.connection is not None
        chunks = iter(response)
        assert connection.connection is None
        assert b"message_stop" in b"".join(chunks)
        assert producers[0].connection is None


class Context(SimpleTestCase):
    def test_producers_tools_and_on_finish_get_the_requests_state_and_on_end_does_not(self):
        tenant, seen = contextvars.ContextVar("tenant", default="public"), []

        def look(*_):
            zone = timezone.get_current_timezone_name()
            seen.append((translation.get_language(), zone, tenant.get()))

        def produce(pub):
            look()
            translation.activate("fr")
            tenant.set("changed")
            run_tools(pub, relay(pub, [call("{}", "f", id="c"), chunk("tool_calls")]), {"f": look})

        look()
        tenant.set("acme")
        for eager in (False, True):
            with translation.override("de"), timezone.override("Asia/Tokyo"):
                DjangoHub(on_end=look, eager=eager).start(produce, owner=1, on_finish=look).result()
                assert translation.get_language() == "de"
        default, *turns = seen
        request, tool = ("de", "Asia/Tokyo", "acme"), ("fr", "Asia/Tokyo", "changed")
        assert turns == [request, tool, request, default] * 2


class Configuration(SimpleTestCase):
    @override_settings(MIDDLEWARE=[])
    def test_a_missing_middleware_is_named(self):
        with self.assertRaisesRegex(ConfigurationError, "HubMiddleware"):
            DjangoHub().find("s", owner=1)

    @override_settings(ESSESSEY={"STOER": "memory://"})
    def test_a_misspelt_setting_is_named(self):
        with self.assertRaisesRegex(ConfigurationError, "stoer"):
            DjangoHub().find("s", owner=1)


class Agents(TransactionTestCase):
    def test_a_frameworks_sync_tool_leaves_no_connection_open(self):
        # Imported here, as they take seconds that the other cases need not wait for.
        from tests.providers import conftest, loopback, test_agents  # noqa: F401 (no telemetry)

        used = []

        def weather(city: str) -> str:
            used.append((sql("SELECT 1"), connections["default"]))
            return "cold"

        for run, answer in test_agents.both_frameworks.args[1]:
            with loopback.LoopbackHost() as host:
                host.play(*loopback.weather_turn(answer))
                upstream = run(host, weather)
                turn = hub.start(partial(relay, upstream=upstream), owner=1)
                assert list(turn.events())[-1].event == "message_stop"
        assert [(rows, wrapper.connection) for rows, wrapper in used] == [([(1,)], None)] * 2
