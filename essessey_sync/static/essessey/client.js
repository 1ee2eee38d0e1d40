// Reads turns in a browser. docs/browser.md is the manual, and client.d.ts has the types.
//
// It is one file because pages import it by one URL, with no build step. From the top down:
// the three public functions, building a message from events, and keeping a connection.

/** Follow the turn that a GET of `url` streams. Returns a turn that fills in as events come. */
export function follow(url, options = {}) {
  const [turn, connection] = readTurn(url, options);
  connection.open();
  return turn;
}

/** Start a turn by POSTing `body` once, and follow it. */
export function start(url, body, options = {}) {
  const [turn, connection] = readTurn(options.resumeUrl ?? url, options);
  turn.started = connection.post(absolute(url), body);
  return turn;
}

/** Follow every turn that a GET of `url` streams from `hub.watch()`. */
export function watch(url, options = {}) {
  const mixed = new MixedTurns(options);
  const handle = { status: "watching", error: null, turns: mixed.newest };
  const connection = new Connection(url, { giveUpAfter: Infinity, ...options }, handle, {
    onOpen: () => mixed.expectRepeats(),
    onLife: () => mixed.endOverdue(),
    onEvent: (event) => mixed.feed(event),
    onConnection: () => notify(options.onConnection, handle),
    onEnd(_, error) {
      Object.assign(handle, { status: "closed", error });
      mixed.endAll(error);
      notify(options.onConnection, handle);
    },
  });
  connection.open();
  return handle;
}

function readTurn(url, options) {
  const message = new Message(options);
  const { turn } = message;
  const connection = new Connection(url, options, turn, {
    onEvent(event) {
      const hasChanged = message.feed(event);
      if (turn.status !== "streaming") return connection.end();
      if (hasChanged) message.notify();
      if (event.name === "error") connection.restart(SOON_MS); // For the part that recovers it.
    },
    // Before the first event a turn is empty, and would blank the message that it continues.
    onConnection: () => (turn.messageId || !turn.started) && message.notify(),
    onEnd(status, error) {
      if (status === "none" && !turn.messageId && !turn.recovering) turn.status = "none";
      else message.end(status === "not_started" ? status : "truncated", error);
      message.notify();
    },
  });
  return [turn, connection];
}

/** A page's exception is reported as uncaught, and is never taken for a broken connection. */
function notify(callback, ...values) {
  try {
    callback?.(...values);
  } catch (error) {
    queueMicrotask(() => {
      throw error;
    });
  }
}

// ---- From events to messages. Nothing here does I/O. ----

// The deltas that carry a block's content: the fields that may hold it, and where it goes.
const CONTENT_DELTAS = new Map([
  ["text_delta", { from: ["text"], to: "text" }],
  ["thinking_delta", { from: ["thinking", "text"], to: "thinking" }],
  ["input_json_delta", { from: ["partial_json"], to: "arguments" }],
  ["json_partial", { from: ["text"], to: "content" }],
]);
const CONTENT_FIELDS = new Map([
  ["text", "text"],
  ["thinking", "thinking"],
  ["tool_result", "content"],
]);
const ID_FIELDS = new Map([
  ["tool_use", ["id", "name"]],
  ["tool_result", ["tool_use_id"]],
]);
const PROSE = ["text", "thinking"];
// `Reducer` has a method of each of these names.
const PROTOCOL_NAMES = new Set([
  "message_start",
  "ping",
  "content_block_start",
  "content_block_delta",
  "content_block_stop",
  "content_block_retract",
  "content_block_status",
  "message_delta",
  "message_stop",
  "error",
]);
const NO_USAGE = { input_tokens: 0, output_tokens: 0 };
const MAX_DEPTH = 64;
const OVERDUE_MS = 60_000; // How long a watch waits for a turn to be repeated or recovered.

const isCall = (block) => block.type.endsWith("tool_use");
const contentField = (block) => (isCall(block) ? "arguments" : CONTENT_FIELDS.get(block.type));
const eventNumber = (id) => Number(/\.(\d+)(~|$)/.exec(id)?.[1]); // NaN if the id has none.

/** Builds one part's message by the rules of the Python `Accumulator`. A test holds them equal. */
class Reducer {
  state = {
    status: "streaming",
    error: null,
    streamId: "",
    messageId: "",
    model: "",
    part: 1,
    stopReason: null,
    stopSequence: null,
    usage: null,
    text: "",
    thinking: "",
    blocks: [],
    events: [],
    callStates: Object.create(null),
    pending: [],
    retracted: 0,
    skipped: 0,
  };
  carriedEvents = 0; // How many of its first events repeat the earlier parts.

  #hasStarted = false;
  #blocks = new Map(); // By their index on the wire, which a retraction makes differ from position.
  #calls = new Map(); // By id.
  #startInputs = new Map(); // By index, for a call that gets no fragment.
  #keyedEvents = new Map(); // Their positions in `events`, by name and key.
  #lastProse = {}; // The last block of text, and that of thinking.

  /** Returns the application's event, if this is one. A malformed event is counted. */
  feed({ name, payload }) {
    try {
      if (!PROTOCOL_NAMES.has(name)) return this.#addEvent(name, payload);
      this[name](payload);
    } catch {
      this.state.skipped++;
      if (name !== "content_block_delta" && name !== "message") return;
      for (const block of this.state.blocks) if (block.open && isCall(block)) block.damaged = true;
    }
  }

  ping() {}

  message_start({ message }) {
    const { id, stream_id, model, part, stop_reason, carried, content } = message;
    this.#hasStarted = true;
    this.carriedEvents = carried?.events ?? 0;
    Object.assign(this.state, { messageId: id ?? "", streamId: stream_id ?? "" });
    Object.assign(this.state, { model: model ?? "", part: part ?? 1 });
    this.state.stopReason = stop_reason ?? null;
    this.#reviseUsage(message.usage);
    for (const [index, content_block] of (content ?? []).entries()) {
      this.content_block_start({ index, content_block });
      this.content_block_stop({ index });
    }
  }

  content_block_start({ index, content_block }) {
    if (this.#blocks.has(index)) throw new Error("The block was started twice.");
    const block = { ...content_block, open: true };
    const field = contentField(block);
    if (isCall(block)) {
      this.#startInputs.set(index, block.input);
      Object.assign(block, { arguments: "", input: null });
    } else if (field && typeof block[field] !== "string") {
      block[field] = block[field] ? JSON.stringify(block[field]) : "";
    }
    this.#blocks.set(index, block);
    this.state.blocks.push(block);
    if (block.type === "tool_use") this.#calls.set(block.id, block);
    this.#addProse(block);
  }

  content_block_delta({ index, delta }) {
    const { type, ...fields } = delta;
    // A reader that missed the turn's start still keeps its prose.
    const kind = !this.#hasStarted && PROSE.find((kind) => type === `${kind}_delta`);
    if (kind && !this.#blocks.has(index)) {
      this.content_block_start({ index, content_block: { type: kind } });
    }
    const block = this.#blocks.get(index);
    if (!block?.open) return this.state.skipped++;
    const content = contentField(block) && CONTENT_DELTAS.get(type);
    if (content) {
      if (content.to !== contentField(block)) throw new Error("It is for another type of block.");
      this.#addContent(block, content.from.map((field) => delta[field]).find(Boolean) ?? "");
    } else if (type === "citations_delta") (block.citations ??= []).push(delta.citation);
    else if (type === "signature_delta") block.signature = delta.signature;
    else if (type === "lost_delta") block.damaged = true;
    else addFields(block, fields);
  }

  content_block_stop({ index }) {
    const block = this.#blocks.get(index);
    if (!block?.open) throw new Error("The block is not open.");
    block.open = false;
    if (block.type === "tool_result") this.#forgetState(block.tool_use_id);
    if (isCall(block) && !block.damaged) {
      const carried = this.#startInputs.get(index) || {};
      if (!block.arguments.trim()) block.arguments = JSON.stringify(carried);
      block.input = parseOrNull(block.arguments);
    }
  }

  content_block_retract({ indexes }) {
    const { state } = this;
    const gone = new Set(indexes.map((index) => this.#blocks.get(index)));
    for (const block of state.blocks.filter((block) => gone.has(block))) {
      block.open = false;
      state.retracted++;
      if (block.type === "tool_use") this.#forgetState(block.id);
    }
    state.blocks = state.blocks.filter((block) => !gone.has(block));
    this.#joinProse();
  }

  content_block_status({ calls, usage }) {
    Object.assign(this.state.callStates, calls);
    this.#reviseUsage(usage);
    this.#listPending();
  }

  message_delta({ delta, usage }) {
    this.state.stopReason = delta.stop_reason ?? this.state.stopReason;
    this.state.stopSequence = delta.stop_sequence ?? this.state.stopSequence;
    this.state.model = delta.model || this.state.model;
    this.state.usage ??= { ...NO_USAGE };
    this.#reviseUsage(usage);
  }

  message_stop() {
    if (!this.#hasStarted) {
      this.end("truncated", { type: "missed_start", message: "The answer's start is missing." });
    } else this.end(this.state.stopReason === "cancelled" ? "cancelled" : "completed", null);
  }

  error(payload) {
    const error = typeof payload?.error === "string" ? { message: payload.error } : payload?.error;
    Object.assign(this.state, { stopReason: null, stopSequence: null });
    this.state.model = payload?.model || this.state.model;
    this.#reviseUsage(payload?.usage);
    this.end("failed", { type: "error", message: "", ...error });
  }

  end(status, error) {
    Object.assign(this.state, { status, error });
    if (status !== "completed") this.state.pending = [];
  }

  #addEvent(name, payload) {
    if (payload === undefined) throw new Error("The payload is not JSON.");
    const keys = Object.keys(payload ?? {}).sort().join();
    let event = { name, data: keys === "data,type" ? payload.data : payload };
    const { events } = this.state;
    if (keys === "data,key,type" && typeof payload.key === "string") {
      event = { name, data: payload.data, key: payload.key };
      const identity = JSON.stringify([name, event.key]);
      if (!this.#keyedEvents.has(identity)) this.#keyedEvents.set(identity, events.length);
      events[this.#keyedEvents.get(identity)] = event;
    } else events.push(event);
    if (name === "frames_skipped" && Number.isInteger(event.data)) this.state.skipped += event.data;
    return event;
  }

  // `text` and `thinking` are kept up to date, as joining them for each event would be quadratic.
  #addContent(block, content) {
    block[contentField(block)] += content;
    if (block === this.#lastProse[block.type]) this.state[block.type] += content;
    else if (PROSE.includes(block.type)) this.#joinProse();
  }

  #addProse(block) {
    if (!PROSE.includes(block.type)) return;
    this.#lastProse[block.type] = block;
    this.state[block.type] += block[block.type];
  }

  #joinProse() {
    Object.assign(this.state, { text: "", thinking: "" });
    for (const block of this.state.blocks) this.#addProse(block);
  }

  #forgetState(id) {
    const wasPending = this.state.pending.length && id in this.state.callStates;
    delete this.state.callStates[id];
    if (wasPending) this.#listPending();
  }

  #listPending() {
    const { callStates, blocks } = this.state;
    this.state.pending = blocks
      .filter((call) => call === this.#calls.get(call.id))
      .map((call) => ({ call, kind: callStates[call.id] }))
      .filter(({ kind }) => kind === "approval" || kind === "result");
  }

  #reviseUsage(counts) {
    const given = Object.entries(counts ?? {}).filter(([, count]) => count !== null);
    if (this.state.usage || given.some(([, count]) => count)) {
      this.state.usage = { ...NO_USAGE, ...this.state.usage, ...Object.fromEntries(given) };
    }
  }
}

/** Shows one message in `turn`, over all the parts that continue it. */
class Message {
  #options;
  #reducer = new Reducer();
  turn = { ...this.#reducer.state, recovering: false };
  #isShown = true; // Whether `turn` shows this reducer, or still the one before it.
  #retractedBefore = 0;

  constructor(options) {
    this.#options = options;
  }

  /** Returns whether `turn` may have changed. */
  feed(event) {
    if (event.name === "message_start") {
      this.#reducer = new Reducer();
      this.#isShown = false;
    }
    const published = this.#reducer.feed(event);
    const number = eventNumber(event.id);
    const isRepeat = !this.#isShown && this.turn.messageId && number <= this.#reducer.carriedEvents;
    if (event.name === "ping" && this.#isShown) return false;
    // While a part repeats the earlier ones, `turn` keeps what it has, so the page never blanks.
    const isWhole = !(number < this.#reducer.carriedEvents);
    if (isWhole) this.#show();
    const { events, onEvent } = this.#options;
    if (published && !isRepeat && (!events || events.includes(published.name))) {
      notify(onEvent, published.name, published.data, published.key, this.turn);
    }
    return isWhole;
  }

  /** No more will come. A failure that was waiting for its recovery now stands. */
  end(status, error) {
    const { turn } = this;
    if (turn.status !== "streaming") return;
    const failure = turn.recovering && error?.type !== "closed" && this.#reducer.state.error;
    Object.assign(turn, failure ? { status: "failed", error: failure } : { status, error });
    Object.assign(turn, { recovering: false, pending: [] });
  }

  notify() {
    notify(this.#options.onChange, this.turn);
  }

  #show() {
    const { turn } = this;
    const { state } = this.#reducer;
    if (!this.#isShown) {
      const differs = (block, at) => JSON.stringify(block) !== JSON.stringify(state.blocks[at]);
      const kept = turn.blocks.findIndex(differs);
      this.#retractedBefore = turn.retracted + (kept < 0 ? 0 : turn.blocks.length - kept);
      this.#isShown = true;
    }
    Object.assign(turn, state);
    turn.retracted += this.#retractedBefore;
    turn.recovering = state.error?.recovering === true;
    if (turn.recovering) Object.assign(turn, { status: "streaming", error: null });
  }
}

/** Sorts a watch's events into messages, and passes over what a reconnect repeats. */
class MixedTurns {
  newest = new Map(); // The newest message's `turn`, by stream id.

  #options;
  #messages = new WeakMap(); // By `turn`.
  // An epoch is the part of an event's id that names its turn, which is one part of a message.
  #reading = new Map(); // By epoch: the message, its last event's number, and since when it waits.
  #finished = new Set(); // Epochs.

  constructor(options) {
    this.#options = options;
  }

  feed(event) {
    // These ended before the watch opened. A reconnect may repeat them, as if they were news.
    if (event.name === "ping") event.payload?.ended?.forEach((epoch) => this.#finished.add(epoch));
    const epoch = /^([^.]+)\.[^.]+~\d+$/.exec(event.id)?.[1];
    if (!epoch || this.#finished.has(epoch)) return;
    const part = this.#reading.get(epoch) ?? this.#begin(epoch, event);
    if (!part || part.isLost) return;
    part.waitsSince = null;
    if (eventNumber(event.id) <= part.had) return;
    part.had = eventNumber(event.id);
    if (part.message.feed(event)) this.#report(epoch, part, event);
  }

  #report(epoch, part, event) {
    const { message } = part;
    const { turn } = message;
    if (turn.messageId && !this.#messages.has(turn)) this.#add(message);
    if (event.name === "error" && turn.recovering) {
      Object.assign(part, { isLost: true, waitsSince: Date.now() });
      if (!turn.messageId) return this.#finish(epoch); // The next part comes whole.
      if (this.newest.get(turn.streamId) !== turn) message.end();
    }
    if (turn.status !== "streaming") this.#finish(epoch);
    // The store has not recorded this ending, so a reconnect may bring another.
    if (event.id.includes(".unstored~")) this.#finished.delete(epoch);
    message.notify();
  }

  /** A new connection repeats each unfinished turn, unless it was erased or has expired. */
  expectRepeats() {
    for (const part of this.#reading.values()) part.waitsSince = Date.now();
  }

  endOverdue() {
    const error = { type: "turn_not_found", message: "The server no longer has this answer." };
    this.#endWhere(({ waitsSince }) => waitsSince && Date.now() - waitsSince > OVERDUE_MS, error);
  }

  endAll(error) {
    this.#endWhere(() => true, error);
  }

  #begin(epoch, { name, payload }) {
    const start = (name === "message_start" && payload?.message) || {};
    const newest = this.newest.get(start.stream_id);
    const continues = newest && newest.messageId === start.id;
    // A later part may come first. A first part after an ending is a new answer under the old id.
    const isOutdated = start.part ? start.part < newest?.part : newest?.status === "streaming";
    if (continues && isOutdated && !newest.recovering) return this.#finish(epoch);
    const message = continues ? this.#messages.get(newest) : new Message(this.#options);
    for (const [other, part] of this.#reading) if (part.message === message) this.#finish(other);
    this.#reading.set(epoch, { message, had: 0, waitsSince: null, isLost: false });
    return this.#reading.get(epoch);
  }

  #add(message) {
    const earlier = this.newest.get(message.turn.streamId);
    this.#messages.set(message.turn, message);
    this.newest.set(message.turn.streamId, message.turn);
    // A new question wins over a recovery.
    this.#endWhere((part) => part.message.turn === earlier && earlier.recovering);
  }

  #endWhere(isOver, error) {
    for (const [epoch, part] of this.#reading) {
      if (!isOver(part)) continue;
      this.#finish(epoch);
      part.message.end("truncated", error);
      part.message.notify();
    }
  }

  #finish(epoch) {
    this.#reading.delete(epoch);
    this.#finished.add(epoch);
  }
}

/** A string is appended to the block's field, and any other value but null replaces it. */
function addFields(block, fields) {
  for (const [field, value] of Object.entries(fields)) {
    if (value === null || ID_FIELDS.get(block.type)?.includes(field)) continue;
    if (field === contentField(block) || field === "__proto__") continue;
    const appends = typeof value === "string" && typeof block[field] === "string";
    block[field] = appends ? block[field] + value : value;
  }
}

/** Returns undefined for text that is not JSON. */
function parse(json) {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}

function parseOrNull(json) {
  const value = parse(json) ?? null;
  return nestsDeeper(value, MAX_DEPTH) ? null : value;
}

function nestsDeeper(value, limit) {
  if (value === null || typeof value !== "object") return false;
  return limit === 0 || Object.values(value).some((item) => nestsDeeper(item, limit - 1));
}

/** Turns one response's bytes into events, as the HTML standard has an EventSource do. */
class Parser {
  retry = null; // The delay that the server asked for, in milliseconds.
  isAlive = false; // Whether anything has come but that request.

  #decoder = new TextDecoder();
  #line = "";
  #endedInCr = false;
  #name = "";
  #data = [];
  #id;

  constructor(lastEventId) {
    this.#id = lastEventId;
  }

  feed(bytes) {
    const text = this.#decoder.decode(bytes, { stream: true });
    if (!text) return [];
    const lines = text.slice(this.#endedInCr && text[0] === "\n" ? 1 : 0).split(/\r\n|\r|\n/);
    this.#endedInCr = text.endsWith("\r");
    lines[0] = this.#line + lines[0];
    this.#line = lines.pop();
    return lines.flatMap((line) => (line ? this.#takeField(line) : this.#dispatch()) ?? []);
  }

  #takeField(line) {
    const [, field, value] = /^([^:]*):? ?(.*)$/s.exec(line);
    if (field !== "retry") this.isAlive = true;
    else if (/^\d+$/.test(value)) this.retry = Number(value);
    if (field === "data") this.#data.push(value);
    else if (field === "event") this.#name = value;
    else if (field === "id" && !value.includes("\0")) this.#id = value;
  }

  #dispatch() {
    const [name, data] = [this.#name || "message", this.#data];
    [this.#name, this.#data] = ["", []];
    if (!data.length) return;
    const payload = parse(data.join("\n"));
    const isUnnamed = name === "message" && PROTOCOL_NAMES.has(payload?.type); // By a gateway.
    return { name: isUnnamed ? payload.type : name, payload, id: this.#id };
  }
}

// ---- Keeping a connection. ----

const SOON_MS = 100;
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 15_000;
const REPLY_MS = 60_000; // How long a request waits for its response's headers.
const LASTING_MS = 5000; // A connection that lasts so long has worked, even with no event.
// Over HTTP/1.1 a browser has six connections to a host for all its tabs. These leave one free.
const CROWD_LIMITS = {
  visible: { streams: 4, restMs: 1000 },
  hidden: { streams: 1, restMs: 10_000 },
};

const absolute = (url) => new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
const isStream = ({ status, headers }) =>
  status === 200 && /^text\/event-stream/i.test(headers.get("Content-Type"));
const mayPass = ({ status }) => status >= 500 || status === 408 || status === 429;

/**
 * One stream of events, over as many requests as it takes. Only a GET is ever repeated.
 *
 * It gives `handle` the members `connected`, `done`, `reconnect` and `close`. One timer runs at a
 * time: for the silence of the request that is under way, or for the next request.
 */
class Connection {
  #url;
  #options;
  #handle;
  #listener;
  #crowd;
  #resolveDone;
  #hasEnded = false;
  #request = null; // The AbortController of the request that is under way.
  #timer = null;
  #lastEventId = "";
  #failures = 0;
  #downSince = null;
  #isResting = false; // It waits of its own accord, so a good moment may cut that short.
  #post = null; // While it is unknown whether a POST has started a turn.
  #canResume = true; // The reply to a POST may not say where.

  constructor(url, options, handle, listener) {
    this.#url = absolute(url);
    this.#options = { giveUpAfter: 300_000, ...options };
    checkOptions(options);
    this.#listener = listener;
    this.#crowd = new Crowd(this.#url.origin, () => this.#makeRoom());
    const closed = { type: "closed", message: "The page stopped following the answer." };
    this.#handle = Object.assign(handle, {
      connected: false,
      done: new Promise((resolve) => (this.#resolveDone = resolve)),
      reconnect: (delay = 0) => this.#reconnect(delay),
      close: () => this.end("truncated", closed),
    });
    globalThis.addEventListener?.("online", this.#wake);
    globalThis.document?.addEventListener("visibilitychange", this.#wake);
  }

  open() {
    const url = new URL(this.#url);
    const headers = {};
    // To another origin the header would need a preflight's consent, and the query needs none.
    if (this.#lastEventId && url.origin === globalThis.location?.origin) {
      headers["Last-Event-ID"] = this.#lastEventId;
    } else if (this.#lastEventId) url.searchParams.set("last_event_id", this.#lastEventId);
    this.#send(url, { headers }, (response, signal) => this.#takeStream(response, signal));
  }

  /** Resolves with whether the request started a turn. */
  post(url, body) {
    const { method = "POST" } = this.#options;
    const isRaw = [FormData, URLSearchParams, Blob].some((kind) => body instanceof kind);
    const isJson = !isRaw && body !== undefined;
    const headers = isJson ? { "Content-Type": "application/json" } : {};
    const init = { method, headers, body: isJson ? JSON.stringify(body) : body };
    const error = { type: "no_reply", message: "No reply came, and no answer has begun." };
    return new Promise((resolve) => {
      this.#post = { resolve, error, sentAt: Date.now() };
      this.#send(url, init, (response, signal) => this.#takeReply(response, signal));
    });
  }

  /** Ask again after `delay`, with no sign of a failure. */
  restart(delay = 0) {
    this.#hangUp();
    if (!this.#hasEnded) this.#timer = setTimeout(() => this.open(), delay);
  }

  end(status, error = null) {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    this.#hangUp();
    this.#crowd.close();
    globalThis.removeEventListener?.("online", this.#wake);
    globalThis.document?.removeEventListener("visibilitychange", this.#wake);
    this.#handle.connected = false;
    this.#post?.resolve(false);
    this.#resolveDone(this.#handle);
    if (this.#post && status === "none") this.#listener.onEnd("not_started", this.#post.error);
    else this.#listener.onEnd(status, error);
  }

  async #send(url, init, take) {
    const { signal } = (this.#request = new AbortController());
    const { headers: given, withCredentials } = this.#options;
    this.#allowSilence(REPLY_MS);
    this.#crowd.enter();
    try {
      const headers = new Headers({ ...init.headers, Accept: "text/event-stream" });
      const own = typeof given === "function" ? await given() : given;
      new Headers(own).forEach((value, name) => headers.set(name, value));
      const response = await fetch(url, {
        ...init,
        headers,
        signal,
        cache: "no-store",
        credentials: withCredentials ? "include" : "same-origin",
        redirect: given ? "manual" : "follow", // A redirect could take them to another origin.
      });
      if (!signal.aborted) await take(response, signal);
    } catch (cause) {
      if (!signal.aborted) this.#retry({ cause });
    }
  }

  async #takeReply(response, signal) {
    const isLoginPage = response.redirected && /html/.test(response.headers.get("Content-Type"));
    if (!response.ok || isLoginPage) {
      const error = (this.#post.error = await refusalOf(response));
      if (signal.aborted) return;
      // A proxy's error or a crash, unlike the application's own refusal, may follow a start.
      const mayHaveStarted = response.status >= 500 && error.type === `http_${response.status}`;
      return mayHaveStarted ? this.#retry() : this.end("not_started", error);
    }
    this.#confirmStart();
    const location = response.headers.get("Content-Location");
    const named = location && new URL(location, response.url);
    if (named?.origin === this.#url.origin && !this.#options.resumeUrl) this.#url = named;
    if (!isStream(response)) return this.restart();
    this.#canResume = Boolean(named || this.#options.resumeUrl);
    await this.#read(response, signal);
  }

  async #takeStream(response, signal) {
    this.#canResume = true;
    if (isStream(response)) return this.#read(response, signal);
    if (mayPass(response)) return this.#retry({ atLeast: retryAfter(response) });
    const error = await refusalOf(response);
    const isMissing = [204, 404].includes(response.status);
    if (!signal.aborted) this.end(isMissing ? "none" : "truncated", error);
  }

  async #read(response, signal) {
    // Only the hub's streams say this. Any other may be silent for long, and may not resume.
    const heartbeat = 1000 * response.headers.get("Essessey-Heartbeat");
    const silence = this.#options.silenceLimit ?? (heartbeat ? 2 * heartbeat + 2000 : Infinity);
    const [firstId, openedAt] = [this.#lastEventId, Date.now()];
    const parser = new Parser(firstId);
    const reader = response.body.getReader();
    this.#listener.onOpen?.();
    for (;;) {
      this.#allowSilence(silence);
      const { done, value } = await reader.read();
      if (signal.aborted) return;
      if (done) break;
      const events = parser.feed(value);
      if (!parser.isAlive) continue;
      if (this.#post && !this.#isOfThisPost(response, openedAt)) return this.end("none");
      this.#confirmStart();
      this.#downSince = null;
      this.#setConnected(true);
      for (const event of events) {
        if (signal.aborted) return;
        this.#lastEventId = event.id;
        this.#listener.onEvent(event);
      }
      this.#listener.onLife?.();
      if (signal.aborted) return;
      if (this.#lastEventId !== firstId || Date.now() - openedAt > LASTING_MS) this.#failures = 0;
      this.#crowd.mayLeave = Boolean(heartbeat && this.#lastEventId && this.#canResume);
      if (this.#makeRoom()) return;
    }
    // A watch ends like this every few minutes, and so does any stream on a worker that stops.
    if (this.#lastEventId !== firstId) this.restart(parser.retry ?? jitter(SOON_MS));
    else this.#retry({ exactly: parser.retry });
  }

  /** After a lost reply, the stream's newest turn is ours if it began after we sent the POST. */
  #isOfThisPost(response, receivedAt) {
    const age = response.headers.get("Essessey-Age");
    return age !== null && 1000 * age <= receivedAt - this.#post.sentAt;
  }

  #confirmStart() {
    this.#post?.resolve(true);
    this.#post = null;
  }

  #retry({ atLeast = 0, exactly = null, cause } = {}) {
    this.#downSince ??= performance.now();
    if (performance.now() - this.#downSince > this.#options.giveUpAfter) {
      const error = { type: "connection_lost", message: "The server could not be reached." };
      return this.end("truncated", cause ? { ...error, cause } : error);
    }
    const backoff = Math.min(FIRST_RETRY_MS * 2 ** this.#failures++, LONGEST_RETRY_MS);
    this.restart(exactly ?? jitter(Math.max(backoff, atLeast)));
    this.#isResting = !atLeast;
    this.#setConnected(false);
  }

  #reconnect(delay) {
    if (this.#hasEnded || this.#post) return;
    this.restart(delay);
    this.#setConnected(false);
  }

  #makeRoom() {
    const restMs = this.#request && this.#crowd.restMs;
    if (!restMs) return false;
    this.restart(jitter(restMs));
    return (this.#isResting = true);
  }

  #wake = () => {
    if (this.#request) this.#crowd.enter(); // Its tab may have been shown or hidden.
    else if (this.#isResting && !globalThis.document?.hidden) this.restart();
  };

  #allowSilence(ms) {
    clearTimeout(this.#timer);
    if (ms < 2 ** 31) this.#timer = setTimeout(() => this.#retry(), ms);
  }

  #hangUp() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    this.#request = null;
    this.#isResting = false;
    this.#crowd.leave();
  }

  #setConnected(connected) {
    if (this.#hasEnded || this.#handle.connected === connected) return;
    this.#handle.connected = connected;
    this.#listener.onConnection();
  }
}

/**
 * Counts the streams to one HTTP/1.1 host, in any tab, that are newer than this one.
 *
 * With too many, this one hangs up for a while, so they take turns. No tab is in charge, and one
 * that dies without a word costs the others one early rest.
 */
class Crowd {
  mayLeave = false; // Whether the stream could be resumed.

  #id = Math.random();
  #channel = null;
  #visibility = null; // Of its tab, while it holds a connection.
  #newer = new Set();

  constructor(origin, onChange) {
    const isMultiplexed = ({ name, nextHopProtocol }) =>
      name.startsWith(`${origin}/`) && /^h[23]/.test(nextHopProtocol);
    if (!globalThis.document || performance.getEntries().some(isMultiplexed)) return;
    this.#channel = new BroadcastChannel(`essessey ${origin}`);
    this.#channel.onmessage = ({ data: { id, visibility } }) => {
      if (visibility && visibility === this.#visibility) this.#newer.add(id);
      else this.#newer.delete(id);
      onChange();
    };
  }

  /** For how long to hang up, or 0 if there is room. */
  get restMs() {
    const limit = CROWD_LIMITS[this.#visibility];
    return this.mayLeave && this.#newer.size >= limit?.streams ? limit.restMs : 0;
  }

  enter() {
    this.#announce(globalThis.document?.hidden ? "hidden" : "visible");
  }

  leave() {
    this.mayLeave = false;
    if (this.#visibility) this.#announce(null);
  }

  close() {
    this.#channel?.close();
  }

  #announce(visibility) {
    this.#visibility = visibility;
    this.#newer.clear();
    this.#channel?.postMessage({ id: this.#id, visibility });
  }
}

function checkOptions({ events, headers }) {
  if (events !== undefined && !Array.isArray(events)) {
    throw new TypeError('`events` is an array of event names, such as ["status"].');
  }
  if (typeof headers !== "function") new Headers(headers); // It throws for what is not valid.
}

/** Keeps the readers of a deploy from all coming back at once. */
function jitter(ms) {
  return ms * (1 + Math.random() / 2);
}

function retryAfter({ headers }) {
  const value = headers.get("Retry-After");
  return (isNaN(value) ? Date.parse(value) - Date.now() : 1000 * value) || 0;
}

/** The cause that the application gave, or else the status. */
async function refusalOf(response) {
  if (response.type === "opaqueredirect") {
    const message = "The server redirected the request, and its headers must not follow.";
    return { type: "redirected", message };
  }
  const cause = (await response.json().catch(() => null))?.error;
  const message = `Expected the answer's stream, and got HTTP ${response.status} without one.`;
  return cause?.type ? cause : { type: `http_${response.status}`, message };
}
