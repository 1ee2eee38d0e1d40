// The page. The history gives what is saved, and one watch gives each answer as it is written,
// whichever tab asked for it.
import { watch } from "/essessey/client.js";
import { Composer } from "./composer.js";
import { ExchangeView } from "./exchange.js";
import { call } from "./server.js";

const DROP_MS = 2000;
const HISTORY_RETRY_MS = 2000;

const $ = (selector) => document.querySelector(selector);
const composer = new Composer($("form"), ask, (text) => showProblem("question", text));
const exchanges = new Map(); // As the history has them, by message id.
const views = new Map(); // By message id.
const turns = new Map(); // As the watch has them, by message id.
const changed = new Set(); // The ids of the messages to draw in the next frame.
const problems = new Map(); // By what failed, so that each is cleared when that works again.
let loads = 0;

const connection = watch(`${location.pathname}/watch`, {
  onChange(turn) {
    const isNew = !turns.has(turn.messageId);
    turns.set(turn.messageId, turn);
    if (isNew || turn.status !== "streaming") loadHistory(); // For its question, or what is saved.
    if (turn.status !== "streaming") forgetFailures();
    if (!turn.pending.length) showProblem("approval", "");
    redraw(turn.messageId);
  },
  onConnection({ connected, status }) {
    if (connected) {
      forgetFailures();
      loadHistory(); // An answer that ends from now on is in one or the other.
    }
    if (status === "closed") showProblem("watch", "The server refused this page. Reload it.");
    drawControls();
  },
});

async function loadHistory() {
  const load = ++loads;
  try {
    const saved = await call("GET", "history");
    if (load !== loads) return;
    showProblem("history", "");
    $("#welcome").hidden = saved.length > 0;
    for (const exchange of saved) addExchange(exchange);
  } catch {
    if (load !== loads) return;
    showProblem("history", "The chat could not be loaded. Trying again…");
    setTimeout(() => load === loads && loadHistory(), HISTORY_RETRY_MS);
  }
}

function addExchange(exchange) {
  const { id, question } = exchange;
  if (!views.has(id)) {
    views.set(id, new ExchangeView(question, (approvals, undo) => approve(id, approvals, undo)));
    $("#exchanges").append(views.get(id).element);
    scrollToEnd();
  }
  exchanges.set(id, exchange);
  composer.confirm(id); // Even if the reply to its POST was lost.
  redraw(id);
}

/** The live turn or the saved answer, whichever is further on. */
function answerOf({ id, answer, part, is_final, is_current }) {
  const turn = turns.get(id);
  if (turn && !is_final && (!answer || turn.part > part)) return turn;
  if (!answer) return { status: is_current ? "streaming" : "none", blocks: [] };
  const saved = { ...answer, stopReason: answer.stop_reason, callStates: answer.call_states };
  const isRecovering = answer.error?.recovering && is_current;
  return isRecovering ? { ...saved, status: "streaming", error: null } : saved;
}

function redraw(id) {
  if (!changed.size) requestAnimationFrame(draw);
  changed.add(id);
}

function draw() {
  const atEnd = $("main").scrollHeight - $("main").scrollTop - $("main").clientHeight < 60;
  for (const exchange of [...changed].map((id) => exchanges.get(id))) {
    if (exchange) views.get(exchange.id).draw(answerOf(exchange), exchange.is_current);
  }
  changed.clear();
  drawControls();
  if (atEnd) scrollToEnd();
}

function drawControls() {
  const { connected, status } = connection;
  const isAnswering = $("article:last-child")?.dataset.status === "streaming";
  $("#stop").hidden = $("#drop").hidden = !isAnswering;
  $("#drop").disabled = !connected;
  $("#connection").className = connected ? "up" : "down";
  const down = status === "closed" ? "Offline" : "Reconnecting…";
  const label = connected ? (isAnswering ? "Live" : "") : down;
  if ($("#connection").textContent !== label) $("#connection").textContent = label;
}

function scrollToEnd() {
  $("main").scrollTop = $("main").scrollHeight;
}

function showProblem(subject, text) {
  if ((problems.get(subject) ?? "") === text) return;
  problems.set(subject, text);
  $("#problem").textContent = [...new Set(problems.values())].join(" ").trim();
}

function forgetFailures() {
  showProblem("stop", "");
  composer.recheck();
}

async function ask(id, question) {
  showProblem("approval", "");
  try {
    await call("POST", "turn", { message_id: id, question });
    composer.confirm(id);
  } catch (error) {
    if (!exchanges.has(id)) showProblem("question", error.message);
  }
  loadHistory();
}

async function approve(id, approvals, undo) {
  showProblem("approval", "");
  const { part } = turns.get(id) ?? {};
  try {
    await call("PATCH", "turn", { message_id: id, approvals });
  } catch (error) {
    undo();
    if (turns.get(id)?.part === part) showProblem("approval", error.message);
    redraw(id);
    loadHistory();
  }
}

$("#stop").onclick = async () => {
  showProblem("stop", "");
  $("textarea").focus();
  await call("DELETE", "turn").catch((error) => showProblem("stop", error.message));
};
$("#drop").onclick = () => connection.reconnect(DROP_MS);
for (const suggestion of document.querySelectorAll("#welcome button")) {
  suggestion.onclick = () => composer.ask(suggestion.textContent);
}
loadHistory();
