import { fileURLToPath } from "node:url";
import { Bell, type WaitOptions } from "./bell.js";
import { storage } from "./context.js";
import { milliseconds } from "./errors.js";
import { Grant } from "./grant.js";
import { native } from "./native.js";

export type Mode = "enforce" | "fail-open" | "observe" | "off";

export interface ConnectOptions {
  /** Roots under which grants may add scopes, such as `tools`. */
  watch?: string | readonly string[];
  /** What operators see. The default is the host and the process id. */
  name?: string;
  /** How long it may go on without hearing from a controller. The default is 5,000 ms. */
  lease?: number;
  /** How long to wait for the first lease. The default is 10,000 ms. */
  timeout?: number;
  /** In place of `KILLCORD_URL`. */
  url?: string;
  /** In place of `KILLCORD_TOKEN`. */
  token?: string;
  /** A ticket from which all the worker's grants derive. */
  ticket?: string;
  /** In place of `KILLCORD_MODE`. */
  mode?: Mode;
  /** With `false` it does not wait for a lease, and work is held until there is one. */
  wait?: boolean;
  /** Is told when the guard is held, released or stopped. The default is `console.warn`. */
  log?: (line: string) => void;
}

// Node puts a signal's default action back when its last listener goes.
process.on("removeListener", (event) => {
  if (event === "SIGTERM" || event === "SIGINT") native.catchFatalSignals();
});

/** Joins the roster, and resolves once the worker holds a lease, even under a stop. */
export async function connect(
  scope: string | readonly string[],
  { watch = [], lease, timeout, log = console.warn, ...others }: ConnectOptions = {},
): Promise<Guard> {
  const options = JSON.stringify({
    ...others,
    scopes: [scope].flat(),
    watch: [watch].flat(),
    lease: lease === undefined ? undefined : milliseconds("lease", lease),
    timeout: timeout === undefined ? undefined : milliseconds("timeout", timeout),
  });
  const bell = new Bell();
  const executable = fileURLToPath(new URL("killcord", import.meta.url));
  const say = (line: string): void => log(`killcord: ${line}`);
  const join = (): Promise<number> => native.connect(options, executable, () => bell.ring(), say);
  return new Guard(await storage.run(undefined, join), bell, say);
}

/** One worker: it holds a lease, hears of stops, and answers them. */
export class Guard {
  /** @internal */ readonly handle: number;
  /** @internal */ readonly bell: Bell;
  /** @internal */ readonly log: (line: string) => void;

  /** @internal */
  constructor(handle: number, bell: Bell, log: (line: string) => void) {
    this.handle = handle;
    this.bell = bell;
    this.log = log;
  }

  /** Takes authority for one unit of work. A stop in force refuses it. */
  grant(): Grant {
    return new Grant(this, native.grant(this.handle));
  }

  /** Turns a ticket back into a grant, which every stop since the ticket was made refuses. */
  async redeem(ticket: string, options?: WaitOptions): Promise<Grant> {
    const redemption = native.beginRedeeming(this.handle, ticket);
    try {
      const poll = (): number => native.pollRedeeming(this.handle, ticket, redemption);
      return new Grant(this, await this.bell.waitOut(poll, options));
    } finally {
      native.endRedeeming(redemption);
    }
  }

  get mode(): Mode {
    return native.mode(this.handle);
  }

  /** What an observer would have done to actions so far. */
  get observed(): { refused: number; held: number; cancelled: number } {
    const [refused, held, cancelled] = native.observed(this.handle);
    return { refused, held, cancelled };
  }

  /**
   * Gives up the lease, ends the running actions as a stop would, waits for them, and says goodbye.
   * Resolves to whether a controller stored that within `timeout` milliseconds.
   */
  async close(timeout = 10_000): Promise<boolean> {
    return native.close(this.handle, milliseconds("timeout", timeout));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }
}
