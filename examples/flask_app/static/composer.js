// The question box. Text leaves it only once the server has that question.
import { direction } from "./exchange.js";

export class Composer {
  #box;
  #button;
  #send;
  #showProblem;
  #unconfirmed = null; // The last question, until the server is known to have it.
  #isSending = false;

  /** `send(id, question)` resolves once the attempt is over, however it went. */
  constructor(form, send, showProblem) {
    this.#box = form.question;
    this.#button = form.querySelector("button");
    this.#send = send;
    this.#showProblem = showProblem;
    form.onsubmit = (event) => {
      event.preventDefault();
      this.ask(this.#box.value, { isTyped: true });
    };
    this.#box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    this.#box.oninput = () => {
      this.#box.dir = direction(this.#box.value);
      this.recheck();
    };
  }

  /** Forget why the last attempt failed, as the cause may have passed. */
  recheck() {
    this.#showProblem(this.#lengthProblem(this.#box.value));
  }

  async ask(question, { isTyped = false } = {}) {
    this.#box.focus();
    if (this.#isSending || !question.trim()) return;
    const problem = this.#lengthProblem(question);
    this.#showProblem(problem);
    if (problem) return;
    // The same question keeps its id, so that sending it again cannot ask it twice.
    const id = this.#unconfirmed?.question === question ? this.#unconfirmed.id : randomId();
    this.#unconfirmed = { id, question, isTyped };
    this.#button.ariaDisabled = this.#isSending = true;
    await this.#send(id, question);
    this.#button.ariaDisabled = this.#isSending = false;
  }

  /** The server has the question with this id. What was typed after it stays in the box. */
  confirm(id) {
    if (id !== this.#unconfirmed?.id) return;
    const { question, isTyped } = this.#unconfirmed;
    this.#unconfirmed = null;
    if (isTyped && this.#box.value.startsWith(question)) {
      this.#box.setRangeText("", 0, question.length);
    }
    this.recheck();
  }

  #lengthProblem(text) {
    const excess = [...text].length - this.#box.dataset.limit;
    return excess > 0 ? `That is too long to send, by ${excess} characters.` : "";
  }
}

// `crypto.randomUUID` is missing from a page that is served over plain HTTP.
function randomId() {
  const numbers = [...crypto.getRandomValues(new BigUint64Array(2))];
  return `msg_${numbers.map((number) => number.toString(36)).join("")}`;
}
