// Draws a question and its answer, live or saved. Everything goes in as text, never as HTML.

const NOTES = {
  cancelled: "Stopped.",
  failed: "The answer failed.",
  truncated: "The rest of this answer did not arrive.",
  none: "This answer was not kept.",
  max_tokens: "The answer reached its length limit.",
  refusal: "The model declined to go on.",
};

export class ExchangeView {
  #answer = element("div", "answer");
  #note = element("p", "note");
  #nodes = []; // By position. They are kept, so that selections and open details survive.
  #retracted = 0;

  constructor(question) {
    const asked = element("p", "question", question);
    this.element = element("article", "", asked, this.#answer, this.#note);
    this.element.dataset.status = "streaming";
  }

  draw({ blocks, status, error, stopReason, retracted = 0 }) {
    if (retracted !== this.#retracted) { // Blocks have left, so the nodes no longer line up.
      this.#retracted = retracted;
      this.#nodes = [];
      this.#answer.replaceChildren();
    }
    const streaming = status === "streaming";
    const results = new Map(blocks.map((block) => [block.tool_use_id, block]));
    blocks.forEach((block, index) => {
      const open = streaming && block.open;
      if (block.type === "text") {
        this.#nodes[index] ??= this.#answer.appendChild(element("p", "text"));
        setText(this.#nodes[index], block.text);
        this.#nodes[index].classList.toggle("open", open);
      } else if (block.type === "thinking" && block.thinking) {
        this.#nodes[index] ??= this.#answer.appendChild(thinking());
        drawThinking(this.#nodes[index], block, open);
      } else if (block.type === "tool_use") {
        this.#nodes[index] ??= this.#cardRow().appendChild(card(block.name));
        drawCard(this.#nodes[index], block, results.get(block.id), streaming);
      }
    });
    this.element.dataset.status = status;
    setText(this.#note, error?.message ?? NOTES[status] ?? NOTES[stopReason] ?? "");
  }

  // Calls that come one after another share a row.
  #cardRow() {
    const last = this.#answer.lastElementChild;
    return last?.className === "cards" ? last : this.#answer.appendChild(element("div", "cards"));
  }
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
  return element("div", "card", title, element("pre", "input"), element("pre", "result"));
}

function drawCard(card, call, result, streaming) {
  const outcome = result?.is_error ? "failed" : "done";
  const waiting = streaming ? "running" : "no result";
  card.dataset.state = result ? outcome : waiting;
  setText(card.querySelector(".state"), card.dataset.state);
  setText(card.querySelector(".input"), call.input ? fields(call.input) : (call.arguments ?? ""));
  setText(card.querySelector(".result"), result ? readable(result.content) : "");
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
