"""What is particular to the Postgres store."""

import secrets
import subprocess
import sys
import traceback

import psycopg
import pytest

from essessey_sync import ConfigurationError, Event, StoreUnavailable, UnsupportedFormat, stores
from essessey_sync.stores import PostgresEventStore
from essessey_sync.stores.postgres import session
from essessey_sync.stores.postgres.database import MAX_CONNECTIONS
from essessey_sync.stores.turns import key_for
from tests.support.corpus import ROOT
from tests.support.crowds import add_others, use_every_call
from tests.support.lossy_proxy import LossyProxy
from tests.support.records import INSTANT, LONG, batch, end, reap, record, start, write_log
from tests.support.servers import free_port, postgres_server
from tests.support.turns import rich_turn
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow

behind_pgbouncer = pytest.mark.parametrize("store_url", ["pgbouncer"], indirect=True)


@pytest.fixture
def prefix():
    return f"t{secrets.token_hex(6)}"


@pytest.fixture
def url(postgres, prefix):
    return f"{postgres.url}?prefix={prefix}&application_name={prefix}"


@pytest.fixture
def store(url):
    with stores.from_url(url) as store:
        yield store


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection


def shorten_timeout(monkeypatch):
    monkeypatch.setattr(session, "TIMEOUT", 0.5)


def connections(admin, prefix):
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
    return [pid for (pid,) in admin.execute(query, [prefix])]


def test_stores_that_race_to_make_the_tables_all_get_them(url):
    def use(n):
        with stores.from_url(url) as store:
            start(store, f"t{n}", stream=str(n))
            return store.lookup(f"t{n}").id

    racers = [in_thread(use, n) for n in range(8)]
    assert [racer.result(60) for racer in racers] == [f"t{n}" for n in range(8)]


def test_apps_with_other_prefixes_share_nothing_and_keywords_do_as_a_url(store, postgres, prefix):
    start(store)
    address = {"host": "127.0.0.1", "port": postgres.port, "user": "postgres", "password": None}
    with PostgresEventStore(prefix=prefix, dbname="postgres", **address) as same:
        assert same.lookup("t1") == record()
    with stores.from_url(f"{postgres.url.replace('ql:', ':')}?prefix={prefix}_2") as other:
        assert other.lookup("t1") is None


def test_a_role_that_may_not_make_tables_is_told_the_command_which_then_serves_it(
    url, admin, prefix
):
    role = f'{prefix} "app" :x {{y}}'
    admin.execute(psycopg.sql.SQL("CREATE ROLE {} LOGIN").format(psycopg.sql.Identifier(role)))
    admin.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")  # As it is from Postgres 15 on.
    with PostgresEventStore(url, user=role) as store:
        with pytest.raises(ConfigurationError, match=r"python -m essessey_sync\.stores\.postgres"):
            start(store)
        command = [sys.executable, "-m", "essessey_sync.stores.postgres", url, "--grant", role]
        for _ in range(2):
            subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        use_every_call(store, "ann")
        store.append("s", Event("e", b"{}"))
        store.clear("s")


def test_a_newer_format_is_refused(store, admin, prefix):
    start(store)
    store.close()
    admin.execute(f"UPDATE {prefix}_format SET version = 3")
    with pytest.raises(UnsupportedFormat, match=r"format 3.*Upgrade"):
        store.lookup("t1")


def test_many_threads_share_a_few_connections_which_close(store, admin, prefix):
    for thread in [in_thread(start, store, f"t{n}", stream=str(n)) for n in range(30)]:
        thread.result(60)
    assert 1 <= len(connections(admin, prefix)) <= MAX_CONNECTIONS
    store.close()
    wait_until(lambda: not connections(admin, prefix))


def test_a_connection_that_the_server_closed_costs_no_call(store, admin, prefix):
    start(store)
    admin.execute("SELECT pg_terminate_backend(%s)", connections(admin, prefix))
    wait_until(lambda: not connections(admin, prefix))
    assert store.lookup("t1") == record()


def test_a_crash_is_an_outage_and_loses_nothing():
    with postgres_server() as server, stores.from_url(server.url) as store:
        start(store)
        server.stop()
        with pytest.raises(StoreUnavailable):
            store.lookup("t1")
        server.start()
        assert store.lookup("t1") == record()


def test_a_locked_table_is_an_outage_that_leaves_nobody_waiting_on_the_server(
    store, admin, prefix, monkeypatch
):
    start(store)
    shorten_timeout(monkeypatch)
    with admin.transaction():
        admin.execute(f"LOCK TABLE {prefix}_turns")
        for call in (lambda: store.lookup("t1"), lambda: store.write([batch(0, 1)], LONG)):
            with pytest.raises(StoreUnavailable):
                call()
        wait_until(lambda: not admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)


def test_a_dead_route_is_an_outage(postgres, url, monkeypatch):
    with LossyProxy(postgres) as proxy, PostgresEventStore(url, port=proxy.port) as store:
        start(store)
        shorten_timeout(monkeypatch)
        proxy.is_silent = True
        with pytest.raises(StoreUnavailable, match="in time"):
            store.lookup("t1")


def test_a_process_that_freezes_within_a_write_loses_its_locks_and_is_reaped(store):
    start(store, term=INSTANT)
    with pytest.raises(StoreUnavailable), store._step(write=True) as tables:
        with pytest.MonkeyPatch.context() as patch:
            shorten_timeout(patch)
            assert tables.progress(["t1"])
        assert reap(store) == 1


def test_the_clock_is_the_databases(store, monkeypatch):
    start(store)
    monkeypatch.setattr("time.time", lambda: 1e11)
    assert not store.lookup("t1").overdue


def test_no_table_holds_an_erased_owners_text(store, admin, prefix):
    def everything():
        admin.execute("SET bytea_output = escape")
        tables = [f"{prefix}_{name}" for name in session.TABLES]
        return str([admin.execute(f"SELECT t::text FROM {name} t").fetchall() for name in tables])

    start(store, owner="secret", stream="secret", metadata="secret")
    end(store, at=write_log(store, [[Event("e", b"private")]]), on_end=0)
    assert "secret" in everything() and "private" in everything()
    store.erase(key_for("secret"))
    assert not any(text in everything() for text in ("secret", "private", key_for("secret")))


@pytest.mark.parametrize("analyzed", [False, True])
def test_no_call_reads_other_owners_turns(store, admin, prefix, analyzed):
    def rows_read():
        store.close()  # A connection reports its counts before it leaves the list.
        wait_until(lambda: not connections(admin, prefix))
        counts = "pg_stat_get_tuples_returned(oid)"
        query = f"SELECT sum({counts}) FROM pg_class WHERE starts_with(relname, %s)"
        return admin.execute(query, [prefix]).fetchone()[0]

    add_others(store, 4000)
    for table in session.TABLES:
        admin.execute(f"ALTER TABLE {prefix}_{table} SET (autovacuum_enabled = off)")
        if analyzed:
            admin.execute(f"ANALYZE {prefix}_{table}")
    before = rows_read()
    use_every_call(store, "ann")
    assert 0 < rows_read() - before < 500


@behind_pgbouncer
def test_pgbouncer_carries_every_call_and_keeps_none_of_our_settings(store_url, pgbouncer):
    def use(name):
        with stores.from_url(f"{store_url}_{name}") as store:
            use_every_call(store, name)

    for user in [in_thread(use, name) for name in "abcd"]:
        user.result(60)
    with psycopg.connect(pgbouncer.url, autocommit=True, prepare_threshold=None) as application:
        query = "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'enable|timeout'"
        assert [application.execute(query).fetchall() for _ in range(8)] == [[]] * 8


@behind_pgbouncer
def test_a_turn_is_followed_through_pgbouncer(make_hub):
    turn = make_hub().start(rich_turn, owner=1)
    assert list(make_hub().get(turn.stream_id, owner=1).events()) == list(turn.events())


@pytest.mark.parametrize(
    "rest",
    [
        "u:se@cret@127.0.0.1/db",
        "u:se/cret@127.0.0.1/db",
        "u:secret%zz@127.0.0.1/db",
        "u:secret@127.0.0.1/db?no_such_option=1",
        "u:secret@127.0.0.1/db?prefix=a;b",
        "u:secret@127.0.0.1/db?prefix=",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(rest):
    with pytest.raises(ConfigurationError) as raised:
        stores.from_url(f"postgresql://{rest}")
    assert "cret" not in "".join(traceback.format_exception(raised.value))


def test_a_bad_keyword_is_named():
    with pytest.raises(ConfigurationError, match="isolation_level"):
        PostgresEventStore(host="127.0.0.1", isolation_level=1)


def test_an_unreachable_server_is_an_outage_that_shows_no_password():
    store = stores.from_url(f"postgresql://u:secret@127.0.0.1:{free_port()}/db")
    with pytest.raises(StoreUnavailable, match="refused") as raised:
        store.lookup("t1")
    assert "secret" not in "".join(traceback.format_exception(raised.value))
