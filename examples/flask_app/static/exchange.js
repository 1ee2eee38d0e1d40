// Draws a question and its answer, live or saved. Everything goes in as text, never as HTML.

const NOTES = {
  cancelled: "Stopped.",
  failed: "The answer failed.",
  truncated: "The rest of this answer did not arrive.",
  none: "This answer was not kept.",
  max_tokens: "The answer reached its length limit.",
  refusal: "The model declined to go on.",
  empty: "The model gave no answer.",
};
const RIGHT_TO_LEFT = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;

export class ExchangeView {
  #answer = element("div", "answer");
  #note = element("p", "note");
  #nodes = []; // By position. They are kept, so that selections and open details survive.
  #drawn = []; // The blocks that the nodes show.
  #decisions = new Map(); // By call id, until every call that waits has one.
  #onDecided;

  /** `onDecided(approvals, undo)` sends the reader's decisions. */
  constructor(question, onDecided) {
    this.#onDecided = onDecided;
    const asked = element("p", "question", question);
    asked.dir = direction(question);
    this.element = element("article", "", asked, this.#answer, this.#note);
    this.element.dataset.status = "streaming";
  }

  /** `mayApprove` says whether the calls that wait can still be answered. */
  draw(turn, mayApprove = false) {
    const { blocks, status, error, stopReason, callStates = {} } = turn;
    // A retraction or a recovery takes blocks away, and then the nodes no longer line up.
    if (this.#drawn.some((old, at) => old.type !== blocks[at]?.type || old.id !== blocks[at].id)) {
      this.#nodes = [];
      this.#answer.replaceChildren();
    }
    this.#drawn = [...blocks];
    const streaming = status === "streaming";
    const results = new Map(blocks.map((block) => [block.tool_use_id, block]));
    const waiting = Object.keys(callStates).filter((id) => callStates[id] === "approval");
    const stateOf = ({ id }) => {
      const result = results.get(id);
      if (result) return result.denied ? "denied" : result.is_error ? "failed" : "done";
      if (!waiting.includes(id)) return streaming ? "running" : "no result";
      if (!streaming && !(mayApprove && status === "completed")) return "not approved";
      if (this.#decisions.has(id)) return this.#decisions.get(id) ? "approved" : "denied";
      return streaming ? "waiting" : "needs approval";
    };
    const decide = (id, isApproved) => {
      this.#decisions.set(id, isApproved);
      this.draw(turn, mayApprove);
      if (!waiting.every((id) => this.#decisions.has(id))) return;
      const approvals = Object.fromEntries(waiting.map((id) => [id, this.#decisions.get(id)]));
      this.#onDecided(approvals, () => this.#decisions.clear());
    };
    blocks.forEach((block, index) => {
      const open = streaming && block.open;
      if (block.type === "text") {
        this.#nodes[index] ??= this.#answer.appendChild(element("p", "text"));
        setText(this.#nodes[index], block.text);
        this.#nodes[index].classList.toggle("open", open);
      } else if (block.type === "thinking") {
        this.#nodes[index] ??= this.#answer.appendChild(thinking());
        this.#nodes[index].hidden = !block.thinking;
        drawThinking(this.#nodes[index], block, open);
      } else if (block.type === "tool_use") {
        this.#nodes[index] ??= this.#cardRow().appendChild(card(block.name));
        drawCard(this.#nodes[index], block, results.get(block.id), stateOf(block), decide);
      }
    });
    this.element.dataset.status = status;
    const isEmpty = !streaming && !blocks.some((block) => block.text?.trim() || block.name);
    const note = error?.message || NOTES[status] || NOTES[stopReason] || (isEmpty && NOTES.empty);
    setText(this.#note, note || "");
  }

  // Calls that come one after another share a row.
  #cardRow() {
    const last = this.#answer.lastElementChild;
    return last?.className === "cards" ? last : this.#answer.appendChild(element("div", "cards"));
  }
}

/** By most words. The browser's own guess is wrong for a sentence that begins with a Latin name. */
export function direction(text) {
  const words = text.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const lead = words.reduce((sum, word) => sum + (RIGHT_TO_LEFT.test(word) ? 1 : -1), 0);
  return lead === 0 ? "auto" : lead > 0 ? "rtl" : "ltr";
}

function thinking() {
  return element("details", "thinking", element("summary"), element("p"));
}

function drawThinking(details, block, open) {
  const [summary, text] = details.children;
  const label = open ? "Thinking…" : "Thinking";
  if (summary.textContent !== label) details.open = open; // Otherwise it is the reader's choice.
  setText(summary, label);
  setText(text, block.thinking);
}

function card(name) {
  const title = element("div", "title", element("b", "", name), element("span", "state"));
  const buttons = [element("button", "primary", "Approve"), element("button", "", "Deny")];
  const choices = element("div", "choices", ...buttons);
  return element("div", "card", title, element("pre", "input"), element("pre", "result"), choices);
}

function drawCard(card, call, result, state, decide) {
  const choices = card.querySelector(".choices");
  choices.hidden = state !== "needs approval";
  for (const [at, button] of [...choices.children].entries()) {
    // The second half of a double click was meant for whatever was here before.
    button.onclick = ({ detail }) => detail < 2 && decide(call.id, at === 0);
  }
  card.dataset.state = state;
  setText(card.querySelector(".state"), state);
  setText(card.querySelector(".input"), call.input ? fields(call.input) : (call.arguments ?? ""));
  setText(card.querySelector(".result"), result && !result.denied ? readable(result.content) : "");
}

function readable(text) {
  try {
    return text.startsWith("{") ? fields(JSON.parse(text)) : text;
  } catch {
    return text;
  }
}

function fields(object) {
  const show = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return Object.entries(object).map(([key, value]) => `${key}: ${show(value)}`).join("\n");
}

function setText(node, text) {
  const shown = node.textContent;
  if (shown === text) return;
  if (shown && text.startsWith(shown)) node.firstChild.appendData(text.slice(shown.length));
  else node.textContent = text;
}

function element(tag, className = "", ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}
