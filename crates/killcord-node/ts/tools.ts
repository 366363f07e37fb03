// What the adapters for tools share.

import { refusalIn, Stopped } from "./errors.js";
import type { Grant } from "./grant.js";
import { native } from "./native.js";

export interface ToolOptions {
  /** How long each call waits out a hold, in milliseconds. The default is for ever. */
  wait?: number;
  /** Whether a stop on a tool tells the model so, and lets the run go on. */
  tellModel?: boolean;
}

export function toolGrant(grant: Grant, name: string): Grant {
  return grant.derive(`tools/${native.segment(name)}`);
}

/** What the model is told, if `error` comes of a stop on a tool. */
export function unavailable(name: string, error: unknown): string | undefined {
  const stop = refusalIn(error);
  if (!(stop instanceof Stopped && `${stop.scope}/`.startsWith("tools/"))) return undefined;
  return (
    `The tool ${name} is unavailable: an operator has stopped it. This call did not finish, ` +
    "though part of it may have taken effect. Do not call it again."
  );
}

export function either(first: AbortSignal, ...others: (AbortSignal | undefined)[]): AbortSignal {
  return AbortSignal.any([first, ...others.filter((signal) => signal !== undefined)]);
}
