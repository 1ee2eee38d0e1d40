// Requests to the chat's server, and what to tell the reader when one fails.

const TIMEOUT_MS = 20_000;
const EXPLANATIONS = {
  turn_in_progress: "An answer is still being written. Wait for it, or stop it.",
  turn_superseded: "The chat has moved on, so that can no longer be approved.",
  turn_not_found: "That answer is no longer on the server.",
  bad_answer: "That has already been decided.",
};

/** Resolves with the reply's JSON, if any. Rejects with an error whose message can be shown. */
export async function call(method, path, body) {
  let response, text;
  try {
    response = await fetch(`${location.pathname}/${path}`, {
      method,
      headers: body && { "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new Error("The server could not be reached.");
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  const reply = isJson ? JSON.parse(text) : null;
  if (response.ok) return reply;
  const cause = EXPLANATIONS[reply?.error?.type] ?? reply?.error?.message;
  throw new Error(cause ?? `The server had a problem (${response.status}).`);
}
