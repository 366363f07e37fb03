// Whose work the running code is.

import { AsyncLocalStorage } from "node:async_hooks";
import type { Action } from "./action.js";
import { Invalid } from "./errors.js";
import type { Grant } from "./grant.js";

/** What an action, `grant.run` or `background` has made current. */
export interface Block {
  readonly grant?: Grant;
  readonly action?: Action;
}

export const storage = new AsyncLocalStorage<Block | undefined>();

/** A timer or a shared pool can go on in the context of an action that has ended. */
export function stillOpen(action?: Action): Action | undefined {
  while (action && !action.isOpen) action = action.outer;
  return action;
}

/**
 * The innermost running action of which work under `grant` is a part. A queue that tenants share may
 * start one's job in the context of another's, so being inside an action is not enough.
 */
export function enclosing(grant: Grant): Action | undefined {
  let action = stillOpen(storage.getStore()?.action);
  while (action && !grant.derivesFrom(action.grant)) action = stillOpen(action.outer);
  return action;
}

/** The actions around the running code, from the innermost. */
export function openActions(): Action[] {
  const open = [];
  for (let it = stillOpen(storage.getStore()?.action); it; it = stillOpen(it.outer)) open.push(it);
  return open;
}

export function currentGrant(): Grant | undefined {
  return storage.getStore()?.grant;
}

/** The grant of the innermost action or `grant.run`. */
export function current(): Grant {
  const grant = currentGrant();
  if (!grant) throw new Invalid("there is no current grant; run this inside `grant.run(...)`");
  return grant;
}

/** The innermost action that is running, for its `signal`. */
export function currentAction(): Action {
  const action = stillOpen(storage.getStore()?.action);
  if (!action) throw new Invalid("no action is running here");
  return action;
}

/** No action outside this call counts or ends what `start` starts. It is for what many runs share. */
export function background<T>(start: () => T): T {
  return storage.run({ grant: currentGrant() }, start);
}
