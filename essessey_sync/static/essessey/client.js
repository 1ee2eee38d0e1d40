// Follows one turn on an EventSource and keeps its blocks. docs/browser.md is the manual.

const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 15_000;

/** Follow the turn that a GET of `url` streams. Returns a `Turn` that fills in as events come. */
export function follow(url, options = {}) {
  return new Turn(url, options);
}

const emptyMessage = () => ({
  messageId: "",
  model: "",
  blocks: [],
  events: [],
  stopReason: null,
  usage: null,
});

// What each of the wire's events, but for the two terminal ones, does to the message.
const UPDATES = {
  message_start(turn, { message }) {
    Object.assign(turn, emptyMessage(), { messageId: message.id, model: message.model });
  },
  content_block_start(turn, { index, content_block }) {
    const block = { ...content_block, open: true };
    if (block.type.endsWith("tool_use")) Object.assign(block, { arguments: "", input: null });
    if (block.type === "tool_result") block.content ??= "";
    turn.blocks[index] = block;
  },
  content_block_delta(turn, { index, delta }) {
    const block = turn.blocks[index];
    const { type, ...fields } = delta;
    if (type === "thinking_delta") append(block, "thinking", delta.thinking ?? delta.text);
    else if (type === "input_json_delta") append(block, "arguments", delta.partial_json);
    else if (type === "json_partial") append(block, "content", delta.text);
    else if (type === "citations_delta") (block.citations ??= []).push(delta.citation);
    else if (type === "signature_delta") block.signature = delta.signature;
    else if (type === "lost_delta") block.damaged = true;
    else for (const [field, value] of Object.entries(fields)) append(block, field, value);
  },
  content_block_stop(turn, { index }) {
    const block = turn.blocks[index];
    block.open = false;
    if (block.type.endsWith("tool_use") && !block.damaged) {
      block.input = parseOrNull(block.arguments.trim() || "{}");
    }
  },
  message_delta(turn, { delta, usage }) {
    Object.assign(turn, { stopReason: delta.stop_reason, usage });
  },
};

class Turn {
  status = "streaming";
  error = null;
  connected = false;

  #url;
  #options;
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
    Object.assign(this, emptyMessage());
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

    for (const [name, update] of Object.entries(UPDATES)) {
      listen(name, (payload) => update(this, payload));
    }
    for (const name of new Set(events)) {
      listen(name, ({ data }) => {
        this.events.push({ name, data });
        onEvent?.(name, data);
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

function append(block, field, value) {
  if (typeof value === "string") block[field] = (block[field] ?? "") + value;
  else if (value != null) block[field] = value;
}

function parseOrNull(json) {
  try {
    return JSON.parse(json);
  } catch {
    return null;
  }
}
