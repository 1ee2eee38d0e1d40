-- A store in format 2, with its deadlines moved to the year 3000 or to 1970. Never edit it.
CREATE TABLE public.essessey_chunks (
    turn bigint NOT NULL,
    stop bigint NOT NULL,
    events bytea NOT NULL,
    ending text NOT NULL,
    saved integer DEFAULT 0 NOT NULL
);
ALTER TABLE ONLY public.essessey_chunks ALTER COLUMN events SET STORAGE EXTERNAL;
CREATE TABLE public.essessey_debts (
    turn bigint NOT NULL,
    duty text NOT NULL,
    due double precision NOT NULL,
    changed double precision NOT NULL,
    attempts integer NOT NULL
);
CREATE TABLE public.essessey_format (
    version integer NOT NULL
);
CREATE TABLE public.essessey_stream_events (
    stream text NOT NULL COLLATE pg_catalog."C",
    "position" bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    event bytea NOT NULL
);
CREATE TABLE public.essessey_streams (
    key text NOT NULL COLLATE pg_catalog."C",
    count bigint NOT NULL,
    expires double precision NOT NULL
);
CREATE TABLE public.essessey_turns (
    number bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    holder text NOT NULL,
    sealed text NOT NULL,
    ending text NOT NULL,
    suspect integer NOT NULL,
    deadline double precision NOT NULL,
    keep double precision NOT NULL,
    stream text NOT NULL COLLATE pg_catalog."C",
    owner text NOT NULL COLLATE pg_catalog."C",
    ttl double precision NOT NULL,
    created double precision NOT NULL,
    leased double precision NOT NULL,
    cancel integer NOT NULL,
    recoverable integer NOT NULL,
    ended_at text NOT NULL,
    packed bigint NOT NULL,
    header text NOT NULL
);
ALTER TABLE public.essessey_turns ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.essessey_turns_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO public.essessey_chunks VALUES (2, 9007199254740991, '\x', 'producer_lost', 0);
INSERT INTO public.essessey_chunks VALUES (1, 61, '\xc100000251789c25cd4b7518301043d134883c1ac99f45e11451105858022360726aaddedbdd9f8fbf5ff7dff79f71c76bdd7ac5c56bdf7ee5e5abae5ee79dafebaed77df7ebb9e77f3f6bb846ae5c95830bb976758e2ee6e4526eba666eb9566ebb76eeb86260183150460cc08881366280460cc8888169c4c03262601b31708c183ddc31badc311aee18ddee184d778c963b464f778c5eee18bddd31fab86370983158660cc28cc1366390660cca8cc169c6e03263709b3178cc181a560c951543b062a8ad18a21543b262685a31b4ac18da560c1d2bc61c9ee31733dae597', 'completed', 369);
INSERT INTO public.essessey_chunks VALUES (2, 2, '\x9293a165c40130a13093a165c40131a131', '', 0);
INSERT INTO public.essessey_chunks VALUES (3, 2, '\x9293a165c40130a13093a165c40131a131', '', 0);
INSERT INTO public.essessey_chunks VALUES (3, 3, '\x9193a165c40132a132', 'completed', 0);
INSERT INTO public.essessey_chunks VALUES (4, 2, '\x9293a165c40130a13093a165c40131a131', '', 0);
INSERT INTO public.essessey_debts VALUES (2, 'on_end', 1, 1, 1);
INSERT INTO public.essessey_format VALUES (2);
INSERT INTO public.essessey_stream_events VALUES ('20d68caec1a1ce067f60295af80b36c4ae508e07a23a68738725a88c5b2e3d73', 1, '43de3a417d75f4818c5a553268b80ce3a5805109a3bbc6b605e9fb0b8f50b485', '\x9193a165c4027b7da131');
INSERT INTO public.essessey_streams VALUES ('20d68caec1a1ce067f60295af80b36c4ae508e07a23a68738725a88c5b2e3d73', 1, 32503680000);
INSERT INTO public.essessey_turns OVERRIDING SYSTEM VALUE VALUES (1, 'packed', 'me', 'completed', 'completed', 0, 32503680000, 600, 'a89c6442cfe7648989dd26adf5fe970dec09f399501624b458adbbc6aebe1835', '9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e', 600, 1, 1, 0, 0, '1700000000.1234567', 9007199254740991, '["packed", "a89c6442cfe7648989dd26adf5fe970dec09f399501624b458adbbc6aebe1835", "ann", "a", "message", "model", 0.0, "{\"tenant\": 7}", false, 1, "", 0]');
INSERT INTO public.essessey_turns OVERRIDING SYSTEM VALUE VALUES (2, 'reaped', 'me', '', 'producer_lost', 0, 32503680000, 600, '60e4dbfaad2c940d399e1d781c714fc50a797cf2228c67d0fb67894252655704', '9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e', 600, 1, 1, 0, 0, '1798911982.949167', 9007199254740991, '["reaped", "60e4dbfaad2c940d399e1d781c714fc50a797cf2228c67d0fb67894252655704", "ann", "b", "message", "model", 0.0, "{}", false, 1, "", 0]');
INSERT INTO public.essessey_turns OVERRIDING SYSTEM VALUE VALUES (4, 'live', 'me', '', '', 0, 32503680000, 600, 'dbdc6f38286b6b76d01cd65673925c9c867f10ba4bda3aa774c1439f58cb4981', '9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e', 600, 1, 1, 1, 1, '', 0, '["live", "dbdc6f38286b6b76d01cd65673925c9c867f10ba4bda3aa774c1439f58cb4981", "ann", "d", "message", "model", 0.0, "{}", false, 1, "", 0]');
INSERT INTO public.essessey_turns OVERRIDING SYSTEM VALUE VALUES (6, 'erased', '', '', 'erased', 0, 32503680000, 0, '', '', 0, 1, 1, 0, 0, '', 9007199254740991, '');
INSERT INTO public.essessey_turns OVERRIDING SYSTEM VALUE VALUES (3, 'sealed', 'me', 'completed', '', 1, 2, 600, '95fc53f8b9b1554be3c856d38fdec1d38b838b0a122bc9f7a1b25bb40d36a603', '9709202e090a03088c3ba9a1655fbbf46bfcf286653b4e0621991dd584d7001e', 600, 1, 1, 0, 0, '1700000000.1234567', 0, '["sealed", "95fc53f8b9b1554be3c856d38fdec1d38b838b0a122bc9f7a1b25bb40d36a603", "ann", "c", "message", "model", 0.0, "{}", false, 1, "", 0]');
SELECT pg_catalog.setval('public.essessey_turns_number_seq', 6, true);
ALTER TABLE ONLY public.essessey_debts
    ADD CONSTRAINT essessey_debts_pkey PRIMARY KEY (turn, duty);
ALTER TABLE ONLY public.essessey_format
    ADD CONSTRAINT essessey_format_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.essessey_stream_events
    ADD CONSTRAINT essessey_stream_events_pkey PRIMARY KEY (stream, "position");
ALTER TABLE ONLY public.essessey_streams
    ADD CONSTRAINT essessey_streams_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.essessey_turns
    ADD CONSTRAINT essessey_turns_id_key UNIQUE (id);
ALTER TABLE ONLY public.essessey_turns
    ADD CONSTRAINT essessey_turns_pkey PRIMARY KEY (number);
CREATE UNIQUE INDEX essessey_chunks_in_order ON public.essessey_chunks USING btree (turn, stop);
CREATE INDEX essessey_debts_by_change ON public.essessey_debts USING btree (duty, changed);
CREATE INDEX essessey_debts_by_due ON public.essessey_debts USING btree (duty, due);
CREATE INDEX essessey_stream_events_by_id ON public.essessey_stream_events USING btree (stream, id, "position");
CREATE INDEX essessey_streams_by_expiry ON public.essessey_streams USING btree (expires);
CREATE INDEX essessey_turns_by_age ON public.essessey_turns USING btree (created) WHERE (owner <> ''::text);
CREATE INDEX essessey_turns_by_owner ON public.essessey_turns USING btree (owner, ending);
CREATE INDEX essessey_turns_by_stream ON public.essessey_turns USING btree (stream, number);
CREATE INDEX essessey_turns_ended ON public.essessey_turns USING btree (deadline) WHERE (ending <> ''::text);
CREATE INDEX essessey_turns_erased ON public.essessey_turns USING btree (created) WHERE (ending = 'erased'::text);
CREATE INDEX essessey_turns_flagged ON public.essessey_turns USING btree (id) WHERE ((cancel + suspect) > 0);
CREATE INDEX essessey_turns_live ON public.essessey_turns USING btree (deadline, leased) WHERE (ending = ''::text);
CREATE INDEX essessey_turns_unpacked ON public.essessey_turns USING btree (packed) WHERE ((ending <> ''::text) AND (packed < '9007199254740991'::bigint));
