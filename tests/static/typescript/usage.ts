// A program that uses the installed client. It must compile under --strict, and then it is run.
import { follow, start, watch, type Turn } from "essessey-client";

function describe(turn: Turn): string[] {
  return turn.blocks.map((block) => {
    if (block.type === "text") return block.text.trim();
    if (block.type === "tool_use") return block.name.trim();
    // @ts-expect-error: Only a block of text is known to have any.
    return block.text.trim();
  });
}

const url = "data:text/event-stream,";
const followed = follow(url, { headers: async () => ({ A: "b" }), onChange: describe });
const started = start(url, { text: "Hi" }, { onChange: (turn) => turn.close() });
const watched = watch(url, { onConnection: ({ turns }) => [...turns.values()].map(describe) });
for (const each of [followed, started, watched]) each.close();
(await started.started) satisfies boolean;
(await followed.done).pending.map(({ call }) => call.id) satisfies string[];

// @ts-expect-error: There is no such status.
followed.status === "finished";
// @ts-expect-error: A watch is no turn.
watched.text;

// The compiler holds these lists to the declared members, and the test to the real ones.
type Members<T> = Record<keyof T, 0>;
const connection = { connected: 0, done: 0, reconnect: 0, close: 0, status: 0, error: 0 } as const;
const ofFollowed: Members<typeof followed> = {
  ...connection,
  ...{ recovering: 0, streamId: 0, messageId: 0, model: 0, part: 0, usage: 0, skipped: 0 },
  ...{ stopReason: 0, stopSequence: 0, text: 0, thinking: 0, blocks: 0, events: 0 },
  ...{ pending: 0, callStates: 0, retracted: 0 },
};
const ofStarted: Members<typeof started> = { ...ofFollowed, started: 0 };
const ofWatched: Members<typeof watched> = { ...connection, turns: 0 };

const names = (objects: object[]) => objects.map((object) => Object.keys(object).sort());
const declared = names([ofFollowed, ofStarted, ofWatched]);
console.log(JSON.stringify({ declared, real: names([followed, started, watched]) }));
