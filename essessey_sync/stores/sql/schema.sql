CREATE TABLE {turns} (
    number      {serial} PRIMARY KEY,
    id          {key} NOT NULL UNIQUE,
    holder      TEXT NOT NULL,
    sealed      TEXT NOT NULL,
    ending      TEXT NOT NULL,
    suspect     INTEGER NOT NULL,
    deadline    DOUBLE PRECISION NOT NULL,
    keep        DOUBLE PRECISION NOT NULL,
    stream      {key} NOT NULL,
    owner       {key} NOT NULL,
    ttl         DOUBLE PRECISION NOT NULL,
    created     DOUBLE PRECISION NOT NULL,
    leased      DOUBLE PRECISION NOT NULL,
    cancel      INTEGER NOT NULL,
    recoverable INTEGER NOT NULL,
    ended_at    TEXT NOT NULL,
    packed      BIGINT NOT NULL,
    header      TEXT NOT NULL
);
CREATE INDEX {turns}_by_stream ON {turns} (stream, number);
CREATE INDEX {turns}_by_owner ON {turns} (owner, ending);
CREATE INDEX {turns}_by_age ON {turns} (created) WHERE owner != '';
CREATE INDEX {turns}_live ON {turns} (deadline, leased) WHERE ending = '';
CREATE INDEX {turns}_ended ON {turns} (deadline) WHERE ending != '';
CREATE INDEX {turns}_flagged ON {turns} (id) WHERE cancel + suspect > 0;
CREATE INDEX {turns}_erased ON {turns} (created) WHERE ending = 'erased';
CREATE INDEX {turns}_unpacked ON {turns} (packed) WHERE ending != '' AND packed < 9007199254740991;

CREATE TABLE IF NOT EXISTS {chunks} (
    turn   BIGINT NOT NULL,
    stop   BIGINT NOT NULL,
    events {bytes} NOT NULL,
    ending TEXT NOT NULL,
    saved  INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX IF NOT EXISTS {chunks}_in_order ON {chunks} (turn, stop);

CREATE TABLE {debts} (
    turn     BIGINT NOT NULL,
    duty     TEXT NOT NULL,
    due      DOUBLE PRECISION NOT NULL,
    changed  DOUBLE PRECISION NOT NULL,
    attempts INTEGER NOT NULL,
    PRIMARY KEY (turn, duty)
);
CREATE INDEX {debts}_by_due ON {debts} (duty, due);
CREATE INDEX {debts}_by_change ON {debts} (duty, changed);

CREATE TABLE IF NOT EXISTS {streams} (
    key     {key} PRIMARY KEY,
    count   BIGINT NOT NULL,
    expires DOUBLE PRECISION NOT NULL
);
CREATE INDEX IF NOT EXISTS {streams}_by_expiry ON {streams} (expires);

CREATE TABLE {stream_events} (
    stream   {key} NOT NULL,
    position BIGINT NOT NULL,
    id       {key} NOT NULL,
    event    {bytes} NOT NULL,
    PRIMARY KEY (stream, position)
);
CREATE INDEX {stream_events}_by_id ON {stream_events} (stream, id, position)
