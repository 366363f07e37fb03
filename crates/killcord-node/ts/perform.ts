// Runs a function as an action, which lasts as long as the function's work.

import { Action, type ActionOptions } from "./action.js";
import { storage } from "./context.js";
import { Held, milliseconds, refusalIn } from "./errors.js";
import { follow } from "./follow.js";
import type { Grant } from "./grant.js";

/** What an adapter tells a budget, so that a call which passes several layers is counted once. */
export interface Layer {
  layer: number;
  atServer?: boolean;
}

let layers = 0;

export function newLayer(): Layer {
  return { layer: ++layers };
}

/** Gives a promise only if it has to wait. */
export function begin(
  grant: Grant,
  label: string,
  options?: ActionOptions,
  layer?: Layer,
): Action | Promise<Action> {
  if (options) milliseconds("wait", options.wait ?? 0);
  const spend = options?.spend;
  const terms = spend || layer ? JSON.stringify({ spend, ...layer }) : undefined;
  try {
    return new Action(grant, label, terms);
  } catch (error) {
    if (!(error instanceof Held)) throw error;
    return grant.guard.bell.waitOut(() => new Action(grant, label, terms), options);
  }
}

/** Gives a promise only if it has to wait, or if `work` does. */
export function perform<T>(
  grant: Grant,
  label: string,
  work: (action: Action) => T,
  options?: ActionOptions,
  layer?: Layer,
): Awaited<T> | Promise<Awaited<T>> {
  const begun = begin(grant, label, options, layer);
  return begun instanceof Action ? runIn(begun, work) : begun.then((it) => runIn(it, work));
}

/** A query builder starts its work when it is awaited, so that happens inside the action. */
function start(work: (action: Action) => unknown, action: Action): unknown {
  const result = work(action);
  const isThenable = typeof (result as PromiseLike<unknown> | undefined)?.then === "function";
  return isThenable ? Promise.resolve(result) : result;
}

function runIn<T>(action: Action, work: (action: Action) => T): Awaited<T> | Promise<Awaited<T>> {
  const fail = (error: unknown): never => {
    const stop = action.finish();
    if (stop && !refusalIn(error)) stop.cause ??= error;
    throw stop ?? error;
  };
  const succeed = (value: unknown): Awaited<T> => {
    let followed: unknown;
    try {
      followed = follow(value, action);
    } catch (error) {
      fail(error);
    }
    // What a stop has interrupted may look whole, so no result is given after one.
    const stop = followed ? action.ended() : action.finish();
    if (stop) throw stop;
    return (followed ?? value) as Awaited<T>;
  };
  let result: unknown;
  try {
    result = storage.run(action, start, work, action);
  } catch (error) {
    fail(error);
  }
  return result instanceof Promise ? result.then(succeed, fail) : succeed(result);
}

/** A generator that calls `start` when its first item is asked for. */
export async function* lazily(start: () => unknown): AsyncGenerator<unknown, unknown, unknown> {
  return yield* (await start()) as AsyncGenerator<unknown, unknown, unknown>;
}

export function isAsyncGeneratorFunction(value: unknown): boolean {
  return Object.prototype.toString.call(value) === "[object AsyncGeneratorFunction]";
}
