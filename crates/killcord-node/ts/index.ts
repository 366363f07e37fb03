/// <reference lib="esnext.disposable" preserve="true" />
/// <reference types="node" preserve="true" />

import "./started.js";
import { native } from "./native.js";

export type { Action, ActionOptions } from "./action.js";
export type { WaitOptions } from "./bell.js";
export { Client, type HoldOptions, type Status, type Target, type Verdict } from "./client.js";
export { background, current, currentAction } from "./context.js";
export { Denied, Held, Invalid, Refused, refusalIn, Stopped, Unreachable } from "./errors.js";
export type { Grant } from "./grant.js";
export { type ConnectOptions, connect, type Guard, type Mode } from "./guard.js";
export { type GuardedOptions, guarded } from "./guarded.js";

/** Encodes any id as one segment of a scope. It ignores letter case. */
export function segment(id: string): string {
  return native.segment(id);
}
