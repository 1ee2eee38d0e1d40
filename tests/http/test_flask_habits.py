"""Flask's command, several hubs, and Flask-SQLAlchemy's pool."""

import threading
from functools import partial

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from essessey_sync import ANYONE, ConfigurationError
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.providers import relay
from essessey_sync.testing import read
from tests.providers.hosts import chunk
from tests.support.waiting import wait_until


@pytest.fixture
def app():
    app = Flask(__name__)
    yield app
    for hub in app.extensions["essessey"]:
        hub.close(0)


@pytest.fixture
def waiting():
    """A producer that goes on until the test is over."""
    over = threading.Event()
    yield lambda pub: (pub.text("A secret."), over.wait(60))
    over.set()


def command(app, *words):
    done = app.test_cli_runner().invoke(args=["essessey", *words])
    return done.exit_code, done.output


def test_the_command_touches_only_what_it_is_told_to(app, tmp_path, waiting):
    saved = []
    hub = FlaskHub(app, f"sqlite:///{tmp_path}/turns.db", on_end=saved.append)
    a, b = (hub.start(waiting, owner=7, stream_id=id) for id in "ab")
    public = hub.start(waiting, owner=ANYONE, stream_id="\x1b[2J\nfake\u202e")
    assert command(app, "stop", "--owner", "7", "--stream", "a")[0] == 0
    wait_until(lambda: (a.status, b.status) == ("cancelled", "streaming"))
    _, listed = command(app, "list", "--owner", "7", "--live")
    assert (a.id in listed, b.id in listed, "secret" in listed) == (False, True, False)
    assert command(app, "list", "--anyone")[1].endswith(f"{public.id}  \\x1b[2J\\nfake\\u202e\n")
    assert command(app, "erase", "--owner", "7", "--live", "--yes")[0] == 1
    assert command(app, "erase", "--owner", "7", "--yes") == (0, "Turns erased: 2\n")
    assert (public.status, [turn.id for turn in saved]) == ("streaming", [a.id])


def test_the_command_says_what_is_wrong(app):
    FlaskHub(app)
    assert "memory://" in command(app, "list", "--anyone")[1]
    assert "--owner" in command(app, "list")[1]
    FlaskHub(app)
    assert "Found 2 hubs" in command(app, "list", "--anyone")[1]
    assert "cannot be imported" in command(app, "list", "--anyone", "--hub", "os.hub")[1]
    assert "not a hub" in command(app, "list", "--anyone", "--hub", "os.path")[1]


def test_config_overrides_a_second_hubs_limit_only_with_a_warning(app, caplog):
    app.config.update(ESSESSEY_MAX_TURNS=500, ESSESSEY_STORE="memory://", REPORTS_TTL=60)
    FlaskHub(app, "sqlite:///unused.db", max_turns=9)
    own = FlaskHub(app, max_turns=5, namespace="REPORTS").runtime().settings
    assert (own.max_turns, own.ttl, caplog.text) == (5, 60, "")
    assert FlaskHub(app, max_turns=5).runtime().settings.max_turns == 500
    assert "was given: max_turns." in caplog.text
    with pytest.raises(ConfigurationError, match="Other hubs"):
        FlaskHub(app, namespace="ESSESSEY_REPORTS")


def test_read_gives_up_on_a_turn_that_does_not_end(app, waiting):
    hub = FlaskHub(app, heartbeat=600)
    app.get("/")(lambda: sse_response(hub.start(waiting, owner=1)))
    with pytest.raises(TimeoutError, match="did not end"):
        read(app.test_client().get("/"), timeout=0.2)


@pytest.mark.slow
class TestSQLAlchemy:
    @pytest.fixture
    def db(self, app, postgres):
        app.config["SQLALCHEMY_DATABASE_URI"] = postgres.url.replace("://", "+psycopg://")
        db = SQLAlchemy(app, engine_options={"pool_size": 4, "max_overflow": 0, "pool_timeout": 20})

        class Note(db.Model):
            text = sa.Column(sa.String, primary_key=True)

        self.Note = Note
        with app.app_context():
            db.create_all()
            db.session.add(Note(text="old"))
            db.session.commit()
            yield db
            db.session.close()
            db.drop_all()
            db.engine.dispose()

    def test_more_turns_than_connections_wait_while_a_page_is_served(self, app, db):
        meeting = threading.Barrier(7, timeout=30)

        def model(note):
            yield chunk(content=note.text)
            meeting.wait()
            meeting.wait()
            yield chunk("stop")

        def produce(pub):
            relay(pub, model(db.session.get(self.Note, "old")))

        hub = FlaskHub(app)
        turns = [hub.start(produce, owner=1) for _ in range(6)]
        meeting.wait()
        assert (db.engine.pool.checkedout(), db.session.query(self.Note).count()) == (0, 1)
        meeting.wait()
        assert [turn.result(30).text for turn in turns] == ["old"] * 6

    @pytest.mark.parametrize("work", ["added", "flushed", "sql", "locked", "setting", "begun"])
    def test_work_under_way_is_neither_lost_nor_committed(self, app, db, work):
        def produce(pub):
            session, run = db.session(), lambda sql: db.session.execute(sa.text(sql))
            add = partial(session.add, self.Note(text="new"))
            if work == "begun":
                session.begin()
            run("SELECT * FROM note")
            {
                "added": add,
                "flushed": lambda: (add(), session.flush()),
                "sql": partial(run, "UPDATE note SET text = 'new'"),
                "locked": session.query(self.Note).with_for_update().all,
                "setting": partial(run, "SELECT set_config('app.tenant', 'acme', true)"),
                "begun": list,
            }[work]()
            transaction = session.get_transaction()
            relay(pub, [chunk("stop")])
            assert session.get_transaction() is transaction
            session.rollback()
            run("SELECT * FROM note")
            relay(pub, [chunk("stop")])
            assert not session.in_transaction()

        FlaskHub(app, eager=True).start(produce, owner=1)
        assert [note.text for note in db.session.query(self.Note)] == ["old"]
