// The addon. Guards, grants and actions are numbers there, and errors are JSON.

import { createRequire } from "node:module";
import { translated } from "./errors.js";

interface Addon {
  client(url?: string, token?: string): object;
  call(client: object, isPost: boolean, route: string, json: string, wait: number): Promise<string>;
  connect(
    options: string,
    executable: string,
    bell: () => void,
    log: (line: string) => void,
  ): Promise<number>;
  close(guard: number, timeout: number): Promise<boolean>;
  mode(guard: number): "enforce" | "fail-open" | "observe" | "off";
  observed(guard: number): [number, number, number];
  reportTrouble(guard: number, what: string): void;
  ticketRefusal(guard: number, ticket: string): string | null;
  unheardScope(guard: number, ticket: string): string | null;
  catchFatalSignals(): void;
  grant(guard: number): number;
  derive(grant: number, scope: string): number;
  release(grant: number): void;
  refusal(grant: number): string | null;
  ticket(guard: number, grant: number): string;
  beginRedeeming(guard: number, ticket: string): number;
  pollRedeeming(guard: number, ticket: string, redemption: number): number;
  endRedeeming(redemption: number): void;
  segment(id: string): string;
  joinTickets(first: string, second: string): string;
  rebaseTicket(derived: string, base: string, onto: string): string;
  begin(grant: number, label: string, outer?: number, terms?: string): number;
  rememberLabel(label: string): number | null;
  quickCalls(): ((first: number, second?: number) => number)[];
  mark(guard: number, action: number, label: string): string;
  addChild(action: number, pid: number): void;
}

const addon: Addon = createRequire(import.meta.url)("./killcord.node");

function rethrow(error: unknown): never {
  throw translated(error);
}

function translating(call: (...given: unknown[]) => unknown): (...given: unknown[]) => unknown {
  return (...given) => {
    try {
      const result = call(...given);
      return result instanceof Promise ? result.catch(rethrow) : result;
    } catch (error) {
      rethrow(error);
    }
  };
}

export const native = Object.fromEntries(
  Object.entries(addon).map(([name, call]) => [name, translating(call)]),
) as unknown as Addon;

/** Each gives -1 where the grant does not pass. */
export const [quickCheck, quickBegin, quickEnd] = addon.quickCalls();
