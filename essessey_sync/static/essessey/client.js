// Follows one turn on an EventSource and keeps its blocks. docs/browser.md is the manual.

const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 15_000;

/** Follow the turn that a GET of `url` streams. Returns a `Turn` that fills in as events come. */
export function follow(url, options = {}) {
  return new Turn(url, options);
}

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
const MAX_DEPTH = 64;

const isCall = (block) => block.type.endsWith("tool_use");
const contentField = (block) => (isCall(block) ? "arguments" : CONTENT_FIELDS.get(block.type));

/** Builds a turn's message by the rules of the Python `Accumulator`. A test holds them equal. */
class Reducer {
  #turn;
  #blocks = new Map(); // By their index on the wire, which a retraction makes differ from position.
  #startInputs = new Map(); // By index, for a call that gets no fragment.
  #keyedEvents = new Map(); // Their positions in `events`, by name and key.

  constructor(turn) {
    const empty = { messageId: "", model: "", stopReason: null, usage: null };
    this.#turn = Object.assign(turn, empty, { blocks: [], events: [], retracted: 0 });
  }

  message_start({ message }) {
    Object.assign(this.#turn, { messageId: message.id, model: message.model });
    for (const [index, content_block] of (message.content ?? []).entries()) {
      this.content_block_start({ index, content_block });
      this.content_block_stop({ index });
    }
  }

  content_block_start({ index, content_block }) {
    if (this.#blocks.has(index)) return;
    const block = { ...content_block, open: true };
    const field = contentField(block);
    if (isCall(block)) {
      this.#startInputs.set(index, block.input);
      Object.assign(block, { arguments: "", input: null });
    } else if (field && typeof block[field] !== "string") {
      block[field] = block[field] ? JSON.stringify(block[field]) : "";
    }
    this.#blocks.set(index, block);
    this.#turn.blocks.push(block);
  }

  content_block_delta({ index, delta }) {
    const block = this.#blocks.get(index);
    if (!block?.open) return;
    const { type, ...fields } = delta;
    const content = contentField(block) && CONTENT_DELTAS.get(type);
    if (content) {
      if (content.to !== contentField(block)) block.damaged = true;
      else block[content.to] += content.from.map((field) => delta[field]).find(Boolean) ?? "";
    } else if (type === "citations_delta") (block.citations ??= []).push(delta.citation);
    else if (type === "signature_delta") block.signature = delta.signature;
    else if (type === "lost_delta") block.damaged = true;
    else addFields(block, fields);
  }

  content_block_stop({ index }) {
    const block = this.#blocks.get(index);
    if (!block?.open) return;
    block.open = false;
    if (isCall(block) && !block.damaged) {
      const carried = this.#startInputs.get(index) || {};
      if (!block.arguments.trim()) block.arguments = JSON.stringify(carried);
      block.input = parseOrNull(block.arguments);
    }
  }

  content_block_retract({ indexes }) {
    const turn = this.#turn;
    const gone = new Set(indexes.map((index) => this.#blocks.get(index)));
    const kept = turn.blocks.filter((block) => !gone.has(block));
    turn.retracted += turn.blocks.length - kept.length;
    turn.blocks = kept;
  }

  message_delta({ delta, usage }) {
    Object.assign(this.#turn, { stopReason: delta.stop_reason, usage });
  }

  addEvent(name, { data, key }) {
    const { events } = this.#turn;
    if (key === undefined) return events.push({ name, data });
    const identity = JSON.stringify([name, key]);
    if (!this.#keyedEvents.has(identity)) this.#keyedEvents.set(identity, events.length);
    events[this.#keyedEvents.get(identity)] = { name, data, key };
  }
}

// The events that `Reducer` has a method for, beside `message_start`.
const UPDATES = [
  "content_block_start",
  "content_block_delta",
  "content_block_stop",
  "content_block_retract",
  "message_delta",
];

class Turn {
  status = "streaming";
  error = null;
  connected = false;

  #url;
  #options;
  #reducer = new Reducer(this);
  #source = null;
  #timer = null;
  #probe = null;
  #resolve;
  #lastEventId = "";
  #failures = 0;
  #downSince = null;

  constructor(url, options) {
    this.#url = new URL(url, globalThis.location?.href);
    this.#options = { events: [], withCredentials: false, giveUpAfter: 300_000, ...options };
    if (!Array.isArray(this.#options.events)) {
      throw new TypeError('`events` is an array of event names, such as ["status"].');
    }
    /** Resolves with the turn however it ends. It never rejects. */
    this.done = new Promise((resolve) => (this.#resolve = resolve));
    this.#connect();
  }

  get text() {
    return this.#joined("text");
  }

  get thinking() {
    return this.#joined("thinking");
  }

  /** Drop the connection, and carry on from the same event after `delay` milliseconds. */
  reconnect(delay = 0) {
    if (this.status !== "streaming") return;
    this.#disconnect();
    this.#timer = setTimeout(() => this.#connect(), delay);
    this.#options.onChange?.(this);
  }

  /** Stop following. The turn itself goes on. */
  close() {
    this.#end("truncated", { type: "closed", message: "The page stopped following the answer." });
  }

  #joined(type) {
    return this.blocks.map((block) => (block.type === type ? block[type] : "")).join("");
  }

  // A new EventSource cannot be given a Last-Event-ID header.
  #resumeUrl() {
    const url = new URL(this.#url);
    if (this.#lastEventId) url.searchParams.set("last_event_id", this.#lastEventId);
    return url;
  }

  #connect() {
    const { events, withCredentials, onEvent, onChange } = this.#options;
    const source = (this.#source = new EventSource(this.#resumeUrl(), { withCredentials }));
    const listen = (name, apply) =>
      source.addEventListener(name, (event) => {
        this.#lastEventId = event.lastEventId;
        apply(JSON.parse(event.data));
        if (this.status === "streaming") onChange?.(this);
      });

    listen("message_start", (payload) => {
      this.#reducer = new Reducer(this); // A source with no ids starts over after a drop.
      this.#reducer.message_start(payload);
    });
    for (const name of UPDATES) listen(name, (payload) => this.#reducer[name](payload));
    for (const name of new Set(events)) {
      listen(name, (payload) => {
        this.#reducer.addEvent(name, payload);
        onEvent?.(name, payload.data, payload.key);
      });
    }
    listen("message_stop", () => {
      this.#end(this.stopReason === "cancelled" ? "cancelled" : "completed");
    });
    source.onopen = () => {
      this.connected = true;
      this.#failures = 0;
      this.#downSince = null;
      onChange?.(this);
    };
    // The wire's `error` event and a broken connection share a name. Only the first has data.
    source.onerror = ({ data }) => {
      if (data === undefined) return this.#dropped();
      const { error, usage = null } = JSON.parse(data);
      Object.assign(this, { stopReason: null, usage });
      this.#end("failed", error);
    };
  }

  #dropped() {
    this.connected = false;
    this.#downSince ??= performance.now();
    if (performance.now() - this.#downSince > this.#options.giveUpAfter) {
      const message = "The server could not be reached.";
      return this.#end("truncated", { type: "connection_lost", message });
    }
    if (this.#source.readyState === EventSource.CLOSED) this.#recover();
    this.#options.onChange?.(this);
  }

  // An EventSource retries a broken connection itself. At any answer but a stream it gives up,
  // without saying what the answer was, so we ask again to see whether that will pass.
  async #recover() {
    const probe = (this.#probe = new AbortController());
    const answer = await inspect(this.#resumeUrl(), this.#options.withCredentials, probe.signal);
    if (probe.signal.aborted) return;
    if (answer.error) {
      const noTurn = !this.messageId && [204, 404].includes(answer.status);
      return noTurn ? this.#end("none") : this.#end("truncated", answer.error);
    }
    const backoff = Math.min(FIRST_RETRY_MS * 2 ** this.#failures++, LONGEST_RETRY_MS);
    // The jitter keeps a deploy's readers from all coming back at once.
    this.reconnect(Math.max(backoff, answer.retryAfter || 0) * (1 + Math.random() / 2));
  }

  #disconnect() {
    this.#source.close();
    this.#probe?.abort();
    clearTimeout(this.#timer);
    this.connected = false;
  }

  #end(status, error = null) {
    if (this.status !== "streaming") return;
    this.#disconnect();
    Object.assign(this, { status, error });
    this.#resolve(this);
    this.#options.onChange?.(this);
  }
}

/** GET `url`. The answer has an `error` if trying again would not help. */
async function inspect(url, withCredentials, signal) {
  const credentials = withCredentials ? "include" : "same-origin";
  const response = await fetch(url, { credentials, signal, cache: "no-store" }).catch(() => null);
  if (!response) return {};
  const { status, headers } = response;
  const streams = status === 200 && headers.get("Content-Type")?.startsWith("text/event-stream");
  if (streams || status >= 500 || status === 408 || status === 429) {
    response.body?.cancel().catch(() => {});
    return { retryAfter: 1000 * headers.get("Retry-After") };
  }
  const cause = (await response.json().catch(() => null))?.error;
  const message = `Expected the answer's stream, and got HTTP ${status} without one.`;
  return { status, error: cause?.type ? cause : { type: `http_${status}`, message } };
}

/** A string is appended to the block's field, and any other value but null replaces it. */
function addFields(block, fields) {
  for (const [field, value] of Object.entries(fields)) {
    if (value === null || ID_FIELDS.get(block.type)?.includes(field)) continue;
    if (field === contentField(block)) continue;
    const appends = typeof value === "string" && typeof block[field] === "string";
    block[field] = appends ? block[field] + value : value;
  }
}

function parseOrNull(json) {
  try {
    const value = JSON.parse(json);
    return nestsDeeper(value, MAX_DEPTH) ? null : value;
  } catch {
    return null;
  }
}

function nestsDeeper(value, limit) {
  if (value === null || typeof value !== "object") return false;
  return limit === 0 || Object.values(value).some((item) => nestsDeeper(item, limit - 1));
}
