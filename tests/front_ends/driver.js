// Lets Python tests use the real AG-UI client. Each line in is a command, and each out its answer.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const tabs = [];
let warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {}; // A run that throws says so in `thrown`.

const commands = {
  open: (options) => tabs.push({ agent: new HttpAgent(options) }) - 1,
  run({ tab, add = [], ...parameters }) {
    const { agent } = tabs[tab];
    const run = (tabs[tab].run = { events: [] });
    agent.addMessages(add);
    const subscriber = {
      onEvent: ({ event }) => void run.events.push(event),
      onRunFinishedEvent: ({ pendingToolCallIds }) => void (run.left = pendingToolCallIds),
    };
    tabs[tab].ended = agent.runAgent(parameters, subscriber).catch((error) => {
      run.thrown = String(error);
    });
  },
  abort: ({ tab }) => tabs[tab].agent.abortRun(),
  messages: ({ tab }) => tabs[tab].agent.messages,
  async ended({ tab }) {
    await tabs[tab].ended;
    const { agent, run } = tabs[tab];
    return { ...run, messages: agent.messages, warnings: warnings.splice(0) };
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { command, ...options } = JSON.parse(line);
  console.log(JSON.stringify({ value: await commands[command](options) }));
}
process.exit();
