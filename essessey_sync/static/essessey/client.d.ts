// The types of client.js. docs/browser.md explains each member.

export type Status =
  | "streaming"
  | "completed"
  | "cancelled"
  | "failed"
  | "truncated"
  | "none"
  | "not_started";

export interface TurnError {
  type: string;
  message: string;
  /** The last exception, if the client gave up on the connection. */
  cause?: unknown;
}

interface BlockFields {
  open: boolean;
  damaged?: boolean;
  hidden?: boolean;
  [field: string]: unknown;
}

export interface TextBlock extends BlockFields {
  type: "text";
  text: string;
  citations?: unknown[];
}

export interface ThinkingBlock extends BlockFields {
  type: "thinking";
  thinking: string;
  signature?: string;
}

export interface ToolUseBlock extends BlockFields {
  type: "tool_use";
  id: string;
  name: string;
  /** The JSON text so far. */
  arguments: string;
  /** Null until the call is whole and valid. */
  input: unknown;
}

export interface ToolResultBlock extends BlockFields {
  type: "tool_result";
  tool_use_id: string;
  content: string;
  is_error?: boolean;
  denied?: boolean;
}

/** A provider's own block. Others than these also pass through, so give a `switch` a default. */
export interface ProviderBlock extends BlockFields {
  type: "redacted_thinking" | `${string}_tool_use` | `${string}_tool_result`;
}

export type Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ProviderBlock;

export interface Pending {
  call: ToolUseBlock;
  kind: "approval" | "result";
}

export interface AppEvent {
  name: string;
  data: unknown;
  key?: string;
}

export interface Usage {
  input_tokens: number;
  output_tokens: number;
  cache_read_input_tokens?: number;
  cache_creation_input_tokens?: number;
}

/** An answer so far. The client changes it in place. */
export interface Turn {
  readonly status: Status;
  readonly error: TurnError | null;
  readonly recovering: boolean;
  readonly streamId: string;
  readonly messageId: string;
  readonly model: string;
  readonly part: number;
  readonly stopReason: string | null;
  readonly stopSequence: string | null;
  readonly usage: Usage | null;
  readonly text: string;
  readonly thinking: string;
  readonly blocks: readonly Block[];
  readonly events: readonly AppEvent[];
  readonly pending: readonly Pending[];
  readonly callStates: Readonly<Record<string, Pending["kind"] | "ready" | "running" | undefined>>;
  readonly retracted: number;
  readonly skipped: number;
}

interface Connection {
  readonly connected: boolean;
  /** Resolves however it ends, and never rejects. */
  readonly done: Promise<this>;
  reconnect(delay?: number): void;
  close(): void;
}

export interface FollowedTurn extends Turn, Connection {}

export interface StartedTurn extends FollowedTurn {
  /** Resolves with true once the server is known to have started the turn. */
  readonly started: Promise<boolean>;
}

export interface Watch extends Connection {
  readonly status: "watching" | "closed";
  readonly error: TurnError | null;
  /** The newest turn of each stream, by stream id. */
  readonly turns: ReadonlyMap<string, Turn>;
}

export interface Options<T extends Turn = FollowedTurn> {
  onChange?: (turn: T) => void;
  onEvent?: (name: string, data: unknown, key: string | undefined, turn: T) => void;
  events?: readonly string[];
  headers?: HeadersInit | (() => HeadersInit | Promise<HeadersInit>);
  withCredentials?: boolean;
  giveUpAfter?: number;
  silenceLimit?: number;
}

export interface StartOptions extends Options<StartedTurn> {
  method?: "POST" | "PUT" | "PATCH";
  resumeUrl?: string | URL;
}

export interface WatchOptions extends Options<Turn> {
  onConnection?: (watch: Watch) => void;
}

/** Follow the turn that a GET of `url` streams. */
export function follow(url: string | URL, options?: Options): FollowedTurn;

/** Start a turn by POSTing `body` once, and follow it. */
export function start(url: string | URL, body?: unknown, options?: StartOptions): StartedTurn;

/** Follow every turn that a GET of `url` streams from `hub.watch()`. */
export function watch(url: string | URL, options?: WatchOptions): Watch;

export {};
