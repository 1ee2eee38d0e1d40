-- A store in format 2, with its deadlines moved to the year 3000 or to 1970. Never edit it.
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1699959621;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE chunks (
    turn   BIGINT NOT NULL,
    stop   BIGINT NOT NULL,
    events BLOB NOT NULL,
    ending TEXT NOT NULL,
    saved  INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "chunks" VALUES(2,9007199254740991,X'','producer_lost',0);
INSERT INTO "chunks" VALUES(1,61,X'C100000251789C25CD4B7518301043D134883C1AC99F45E11451105858022360726AADDEDBDD9F8FBF5FF7DFF79F71C76BDD7AC5C56BDF7EE5E5ABAE5EE79DAFEBAED77DF7EBB9E77F3F6BB846AE5C95830BB976758E2EE6E4526EBA666EB9566EBB76EEB86260183150460CC08881366280460CC8888169C4C03262601B31708C183DDC31BADC311AEE18DDEE184D778C963B464F778C5EEE18BDDD31FAB86370983158660CC28CC1366390660CCA8CC169C6E03263709B3178CC181A560C951543B062A8AD18A21543B262685A31B4AC18DA560C1D2BC61C9EE31733DAE597','completed',369);
INSERT INTO "chunks" VALUES(2,2,X'9293A165C40130A13093A165C40131A131','',0);
INSERT INTO "chunks" VALUES(3,2,X'9293A165C40130A13093A165C40131A131','',0);
INSERT INTO "chunks" VALUES(3,3,X'9193A165C40132A132','completed',0);
INSERT INTO "chunks" VALUES(4,2,X'9293A165C40130A13093A165C40131A131','',0);
CREATE TABLE debts (
    turn     BIGINT NOT NULL,
    duty     TEXT NOT NULL,
    due      DOUBLE PRECISION NOT NULL,
    changed  DOUBLE PRECISION NOT NULL,
    attempts INTEGER NOT NULL,
    PRIMARY KEY (turn, duty)
);
INSERT INTO "debts" VALUES(2,'on_end',1.0,1.0,1);
CREATE TABLE stream_events (
    stream   TEXT NOT NULL,
    position BIGINT NOT NULL,
    id       TEXT NOT NULL,
    event    BLOB NOT NULL,
    PRIMARY KEY (stream, position)
);
INSERT INTO "stream_events" VALUES('20d68caec1a1ce067f60295af80b36c4ae508e07a23a68738725a88c5b2e3d73',1,'43de3a417d75f4818c5a553268b80ce3a5805109a3bbc6b605e9fb0b8f50b485',X'9193A165C4027B7DA131');
CREATE TABLE streams (
    key     TEXT PRIMARY KEY,
    count   BIGINT NOT NULL,
    expires DOUBLE PRECISION NOT NULL
);
INSERT INTO "streams" VALUES('20d68caec1a1ce067f60295af80b36c4ae508e07a23a68738725a88c5b2e3d73',1,32503680000.0);
CREATE TABLE turn_states (
    number      INTEGER PRIMARY KEY,
    id          TEXT NOT NULL UNIQUE,
    holder      TEXT NOT NULL,
    sealed      TEXT NOT NULL,
    ending      TEXT NOT NULL,
    suspect     INTEGER NOT NULL,
    deadline    DOUBLE PRECISION NOT NULL,
    keep        DOUBLE PRECISION NOT NULL,
    stream      TEXT NOT NULL,
    owner       TEXT NOT NULL,
    ttl         DOUBLE PRECISION NOT NULL,
    created     DOUBLE PRECISION NOT NULL,
    leased      DOUBLE PRECISION NOT NULL,
    cancel      INTEGER NOT NULL,
    recoverable INTEGER NOT NULL,
    ended_at    TEXT NOT NULL,
    packed      BIGINT NOT NULL,
    header      TEXT NOT NULL
);
INSERT INTO "turn_states" VALUES(1,'packed','me','completed','completed',0,32503680000.0,600.0,'a89c6442cfe7648989dd26adf5fe970dec09f399501624b458adbbc6aebe1835','9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e',600.0,1.0,1.0,0,0,'1700000000.1234567',9007199254740991,'["packed", "a89c6442cfe7648989dd26adf5fe970dec09f399501624b458adbbc6aebe1835", "ann", "a", "message", "model", 0.0, "{\"tenant\": 7}", false, 1, "", 0]');
INSERT INTO "turn_states" VALUES(2,'reaped','me','','producer_lost',0,32503680000.0,600.0,'60e4dbfaad2c940d399e1d781c714fc50a797cf2228c67d0fb67894252655704','9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e',600.0,1.0,1.0,0,0,'1798911982.47457',9007199254740991,'["reaped", "60e4dbfaad2c940d399e1d781c714fc50a797cf2228c67d0fb67894252655704", "ann", "b", "message", "model", 0.0, "{}", false, 1, "", 0]');
INSERT INTO "turn_states" VALUES(3,'sealed','me','completed','',1,2.0,600.0,'95fc53f8b9b1554be3c856d38fdec1d38b838b0a122bc9f7a1b25bb40d36a603','9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e',600.0,1.0,1.0,0,0,'1700000000.1234567',0,'["sealed", "95fc53f8b9b1554be3c856d38fdec1d38b838b0a122bc9f7a1b25bb40d36a603", "ann", "c", "message", "model", 0.0, "{}", false, 1, "", 0]');
INSERT INTO "turn_states" VALUES(4,'live','me','','',0,32503680000.0,600.0,'dbdc6f38286b6b76d01cd65673925c9c867f10ba4bda3aa774c1439f58cb4981','9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e',600.0,1.0,1.0,1,1,'',0,'["live", "dbdc6f38286b6b76d01cd65673925c9c867f10ba4bda3aa774c1439f58cb4981", "ann", "d", "message", "model", 0.0, "{}", false, 1, "", 0]');
INSERT INTO "turn_states" VALUES(5,'erased','','','erased',0,32503680000.0,0.0,'','',0.0,1.0,1.0,0,0,'',9007199254740991,'');
CREATE INDEX turn_states_by_stream ON turn_states (stream, number);
CREATE INDEX turn_states_by_owner ON turn_states (owner, ending);
CREATE INDEX turn_states_by_age ON turn_states (created) WHERE owner != '';
CREATE INDEX turn_states_live ON turn_states (deadline, leased) WHERE ending = '';
CREATE INDEX turn_states_ended ON turn_states (deadline) WHERE ending != '';
CREATE INDEX turn_states_flagged ON turn_states (id) WHERE cancel + suspect > 0;
CREATE INDEX turn_states_erased ON turn_states (created) WHERE ending = 'erased';
CREATE INDEX turn_states_unpacked ON turn_states (packed) WHERE ending != '' AND packed < 9007199254740991;
CREATE UNIQUE INDEX chunks_in_order ON chunks (turn, stop);
CREATE INDEX debts_by_due ON debts (duty, due);
CREATE INDEX debts_by_change ON debts (duty, changed);
CREATE INDEX streams_by_expiry ON streams (expires);
CREATE INDEX stream_events_by_id ON stream_events (stream, id, position)
;
COMMIT;
