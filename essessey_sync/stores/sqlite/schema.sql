CREATE TABLE turns (
    number   INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    stream   TEXT NOT NULL,
    header   TEXT NOT NULL,
    holder   TEXT NOT NULL,
    ttl      REAL NOT NULL,
    deadline REAL NOT NULL, -- Of the lease while the turn is live, and of its retention afterwards.
    suspect  INTEGER NOT NULL DEFAULT 0,
    cancel   INTEGER NOT NULL DEFAULT 0,
    ending   TEXT NOT NULL DEFAULT ''
);
CREATE INDEX turns_by_stream ON turns (stream, number);
CREATE INDEX live_turns ON turns (deadline) WHERE ending = '';
CREATE INDEX ended_turns ON turns (deadline) WHERE ending != '';
CREATE INDEX flagged_turns ON turns (id) WHERE cancel + suspect > 0;

CREATE TABLE chunks (
    turn   INTEGER NOT NULL,
    stop   INTEGER NOT NULL,
    events BLOB NOT NULL,
    ending TEXT NOT NULL
);
CREATE UNIQUE INDEX chunks_in_order ON chunks (turn, stop);

CREATE TABLE streams (
    key     TEXT PRIMARY KEY,
    count   INTEGER NOT NULL,
    expires REAL NOT NULL
);
CREATE INDEX streams_by_expiry ON streams (expires);

CREATE TABLE events (
    stream   TEXT NOT NULL,
    position INTEGER NOT NULL,
    id       TEXT,
    name     TEXT NOT NULL,
    data     BLOB NOT NULL,
    PRIMARY KEY (stream, position)
);
CREATE INDEX events_by_id ON events (stream, id, position);
