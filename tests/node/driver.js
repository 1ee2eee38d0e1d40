// Lets Python tests use the real clients. Each line in is a command, and each line out its answer.
import { createInterface } from "node:readline";

const chats = [];

// What a UI framework's binding gives the Chat class.
const plainState = (messages) => ({
  status: "ready",
  messages,
  snapshot: structuredClone,
  pushMessage(message) {
    this.messages = [...this.messages, structuredClone(message)];
  },
  popMessage() {
    this.messages = this.messages.slice(0, -1);
  },
  replaceMessage(index, message) {
    this.messages = this.messages.with(index, structuredClone(message));
  },
});

function begin(entry, request) {
  entry.pending++;
  request.finally(() => entry.pending--);
}

const commands = {
  async open({ version, api, id, messages, automatic }) {
    const ai = await import(version);
    const { AbstractChat, DefaultChatTransport, validateUIMessages } = ai;
    if (messages.length) await validateUIMessages({ messages });
    const entry = { pending: 0, toolCalls: [] };
    entry.chat = new (class extends AbstractChat {})({
      id,
      state: plainState(messages),
      transport: new DefaultChatTransport({ api }),
      onToolCall: ({ toolCall }) => void entry.toolCalls.push(toolCall.toolCallId),
      sendAutomaticallyWhen: (state) =>
        automatic &&
        state.messages.at(-1).metadata?.stopReason === "tool_use" &&
        (ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
          ai.lastAssistantMessageIsCompleteWithToolCalls(state)),
      onFinish: ({ finishReason }) => (entry.finishReason = finishReason),
    });
    return chats.push(entry) - 1;
  },
  send: ({ chat, ...message }) => begin(chats[chat], chats[chat].chat.sendMessage(message)),
  regenerate: ({ chat, ...which }) => begin(chats[chat], chats[chat].chat.regenerate(which)),
  approve: ({ chat, ...answer }) => chats[chat].chat.addToolApprovalResponse(answer),
  output: ({ chat, ...answer }) => chats[chat].chat.addToolOutput(answer),
  resume: ({ chat }) => begin(chats[chat], chats[chat].chat.resumeStream()),
  stop: ({ chat }) => chats[chat].chat.stop(),
  state({ chat }) {
    const { chat: { status, messages, error }, ...rest } = chats[chat];
    return { status, messages, error: error?.message, ...rest };
  },
  async anthropic({ baseURL, text }) {
    const { default: Anthropic } = await import("@anthropic-ai/sdk");
    const client = new Anthropic({ baseURL, apiKey: "none", maxRetries: 0 });
    const messages = [{ role: "user", content: text }];
    return client.messages.stream({ model: "m", max_tokens: 1, messages }).finalMessage();
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { command, ...options } = JSON.parse(line);
  try {
    console.log(JSON.stringify({ value: await commands[command](options) }));
  } catch (error) {
    console.log(JSON.stringify({ thrown: String(error) }));
  }
}
process.exit();
