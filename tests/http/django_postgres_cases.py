"""Django test cases on Postgres, which test_django.py runs."""

import gc
import io
import threading
from types import ModuleType

from django.core import checks
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import SimpleTestCase, TransactionTestCase, override_settings
from django.urls import path
from ninja import NinjaAPI

from essessey_sync.django import DjangoHub, add_ninja_handlers
from essessey_sync.providers import relay, tool_loop
from essessey_sync.testing import read
from tests.apps.django_urls import hub
from tests.http.django_cases import sql
from tests.providers.hosts import call, chunk

hub.runtime()  # As an application may, before the runner has made its database.


def start_waiting(case, **options):
    over = threading.Event()
    case.addCleanup(over.set)
    return hub.start(lambda pub: (pub.text("So far"), over.wait(60)), **options)


class Pool(TransactionTestCase):
    def test_the_store_is_in_the_test_database(self):
        assert read(self.client.post("/turn/a?count=2")).text == "0 1 "
        assert sql("SELECT current_database(), count(*) > 0 FROM chat_turns") == [
            ("test_shop", True)
        ]

    def test_more_turns_than_connections_wait_for_models_and_tools_while_a_page_is_served(self):
        meeting = threading.Barrier(7, timeout=30)

        def wait():
            meeting.wait()
            meeting.wait()

        def ask(so_far):
            sql("SELECT 1")
            return answer(so_far)

        def answer(so_far):
            wait()
            yield chunk("stop") if so_far.executions else call("{}", "wait", id="c")
            yield chunk("tool_calls")

        def produce(pub):
            tool_loop(pub, ask, {"wait": wait}, needs_approval=lambda call: not sql("SELECT 1"))

        connection.close()
        turns = [hub.start(produce, owner=1) for _ in range(6)]
        for _ in ("model", "tool", "model"):
            meeting.wait()
            assert sql("SELECT 1") == [(1,)]
            meeting.wait()
        assert [turn.result(30).status for turn in turns] == ["completed"] * 6

    def test_a_transaction_and_an_iterator_keep_their_connection(self):
        def produce(pub):
            with transaction.atomic():
                sql("SELECT set_config('app.note', 'a', true)")
                relay(pub, [chunk("stop")])
                pub.text(sql("SELECT current_setting('app.note')")[0][0])
            with connection.chunked_cursor() as cursor:
                cursor.execute("SELECT 'b'")
                relay(pub, [chunk("stop")])
                pub.text(cursor.fetchone()[0])
            relay(pub, [chunk("stop")])
            pub.text(str(connection.connection))

        assert hub.start(produce, owner=1).result(30).text == "abNone"


class Habits(TransactionTestCase):
    def manage(self, *words):
        out = io.StringIO()
        call_command("essessey", *words, "--hub", "tests.apps.django_urls.hub", stdout=out)
        return out.getvalue()

    def test_the_command_lists_stops_and_erases(self):
        turn = start_waiting(self, owner="ada", stream_id="s")
        assert f"streaming     1  {turn.id}  s" in self.manage("list", "--owner", "ada")
        assert "cancelled" in self.manage("stop", "--owner", "ada")
        with self.assertRaisesRegex(CommandError, "--yes"):
            self.manage("erase", "--owner", "ada")
        assert self.manage("erase", "--owner", "ada", "--yes") == "Turns erased: 1\n"
        assert hub.turns(owner="ada") == []

    def test_ninja_keeps_the_statuses(self):
        api, urls = NinjaAPI(), ModuleType("urls")
        add_ninja_handlers(api)
        api.get("/turn")(lambda request: hub.get("none", owner=1))
        urls.urlpatterns = [path("", api.urls)]
        for debug in (False, True):
            with override_settings(ROOT_URLCONF=urls, DEBUG=debug):
                assert self.client.get("/turn").status_code == 404

    def test_read_gives_up_on_a_turn_that_does_not_end(self):
        start_waiting(self, owner=1, stream_id="slow")
        with self.assertRaisesRegex(TimeoutError, "did not end within 0.2 s"):
            read(self.client.get("/turn/slow"), timeout=0.2)

    async def test_read_takes_the_async_clients_response(self):
        assert read(await self.async_client.post("/turn/b?count=2")).text == "0 1 "
        start_waiting(self, owner=1, stream_id="slower")
        with self.assertRaises(TimeoutError):
            read(await self.async_client.get("/turn/slower"), timeout=0.2)


class Checks(SimpleTestCase):
    def setUp(self):
        gc.collect()  # The hubs of other cases.

    def found(self, **settings):
        with override_settings(**settings):
            messages = checks.run_checks(tags=["essessey"], include_deployment_checks=True)
        return {message.id.removeprefix("essessey."): message.msg for message in messages}

    def test_each_mistake_is_named(self):
        assert self.found() == {}
        assert "HubMiddleware" in self.found(MIDDLEWARE=[])["E001"]
        assert self.found(ESSESSEY={"EAGER": True}).keys() == {"W002", "W003"}
        for setting, id, words in [
            ("redis://", "E002", "is a dict"),
            ({"TLL": 1}, "E002", "'tll'"),
            ({"ON_END": "chat.save"}, "E002", "on_end cannot be imported"),
            ({"STORE": "turns.db"}, "E003", "has no ://"),
            ({"STORE": "django://other"}, "E003", "default, small"),
            ({"STORE": "django://small"}, "E003", "that database is SQLite"),
        ]:
            assert words in self.found(ESSESSEY=setting)[id]

    def test_a_second_hub_is_warned_about_or_has_settings_of_its_own(self):
        second, own = DjangoHub(max_turns=5), DjangoHub(max_turns=5, namespace="REPORTS")
        both = {"ESSESSEY": {"MAX_TURNS": 500}, "REPORTS": {"TTL": 60}}
        assert "max_turns" in self.found(**both)["W001"]
        with override_settings(**both), self.assertLogs("essessey_sync", "WARNING"):
            assert second.runtime().settings.max_turns == 500
            assert (own.runtime().settings.max_turns, own.runtime().settings.ttl) == (5, 60)
