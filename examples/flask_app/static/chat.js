// The page's behaviour. The server is the only record: a reload and a new tab both just `sync()`.
import { follow } from "/essessey/client.js";
import { ExchangeView } from "./exchange.js";

const DROP_MS = 2000;

const $ = (selector) => document.querySelector(selector);
const form = $("form");
const turnUrl = `${location.pathname}/turn`;
const otherTabs = new BroadcastChannel(location.pathname);
const views = new Map(); // By message id.
let live = null; // The turn that this tab is following.

/** Show the saved conversation, and follow its last answer if that has not ended. */
async function sync() {
  const exchanges = await (await call(`${location.pathname}/history`)).json();
  for (const exchange of exchanges) {
    if (views.has(exchange.id)) continue;
    const view = new ExchangeView(exchange.question);
    views.set(exchange.id, view);
    $("#exchanges").append(view.element);
    if (exchange.answer) view.draw({ ...exchange.answer, stopReason: exchange.answer.stop_reason });
    else if (exchange === exchanges.at(-1)) watch(exchange.id, view);
    else view.draw({ status: "truncated", blocks: [] });
  }
  $("#welcome").hidden = views.size > 0;
  drawControls();
  scrollToEnd();
}

function watch(id, view) {
  let frame = null;
  live = follow(turnUrl, {
    onChange(turn) {
      // Another tab got its next question in first, so the stream has moved on.
      if (turn.messageId && turn.messageId !== id) return location.reload();
      frame ??= requestAnimationFrame(() => {
        frame = null;
        const atEnd = $("main").scrollHeight - $("main").scrollTop - $("main").clientHeight < 60;
        view.draw(turn);
        drawControls();
        if (atEnd) scrollToEnd();
      });
    },
  });
}

function drawControls() {
  const busy = live?.status === "streaming";
  $("#live").hidden = $("#stop").hidden = !busy;
  $("#send").hidden = busy;
  $("#send").disabled = busy;
  $("#drop").disabled = !live?.connected;
  $("#connection").className = live?.connected ? "up" : "down";
  const waiting = live?.messageId ? "Reconnecting…" : "Connecting…";
  const label = live?.connected ? "Live" : waiting;
  if ($("#connection").textContent !== label) $("#connection").textContent = label;
}

function scrollToEnd() {
  $("main").scrollTop = $("main").scrollHeight;
}

async function ask(question) {
  if ($("#send").disabled || !question.trim()) return;
  $("#send").disabled = true;
  try {
    const headers = { "Content-Type": "application/json" };
    await call(turnUrl, { method: "POST", headers, body: JSON.stringify({ question }) });
    form.reset();
    otherTabs.postMessage("asked");
    await sync();
  } finally {
    drawControls();
  }
}

async function call(url, options) {
  const response = await fetch(url, options);
  if (response.ok) return response;
  const cause = await response.json().catch(() => null);
  throw new Error(cause?.error?.message ?? `The server answered ${response.status}.`);
}

/** Run something that talks to the server, and show why if it fails. */
async function attempt(action) {
  $("#problem").hidden = true;
  try {
    await action();
  } catch (error) {
    Object.assign($("#problem"), { textContent: error.message, hidden: false });
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  attempt(() => ask(form.question.value));
};
form.question.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
};
for (const suggestion of document.querySelectorAll("#welcome button")) {
  suggestion.onclick = () => attempt(() => ask(suggestion.textContent));
}
$("#stop").onclick = () => attempt(() => call(turnUrl, { method: "DELETE" }));
$("#drop").onclick = () => live.reconnect(DROP_MS);
otherTabs.onmessage = () => attempt(sync);
attempt(sync);
