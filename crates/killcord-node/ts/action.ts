import type { WaitOptions } from "./bell.js";
import { enclosing, stillOpen, storage } from "./context.js";
import type { Stopped } from "./errors.js";
import type { Grant } from "./grant.js";
import { native, quickBegin, quickEnd } from "./native.js";

export interface ActionOptions extends WaitOptions {
  /** Amounts of budgets' units. An action spends one of `actions` unless this says otherwise. */
  spend?: Record<string, number>;
}

const labels = new Map<string, number>();
let hasRoomForLabels = true;

/** Copying a label into the addon is a large part of an action's cost, so the first few are numbered. */
function numberOf(label: string): number {
  let number = labels.get(label) ?? null;
  if (number === null && hasRoomForLabels && label.length < 100) {
    number = native.rememberLabel(label);
    if (number === null) hasRoomForLabels = false;
    else labels.set(label, number);
  }
  return number ?? -1;
}

/** Work that a stop's verdict waits for. */
export class Action {
  readonly grant: Grant;
  /** @internal */ readonly label: string;
  /** @internal */ readonly handle: number;
  /** @internal */ outer: Action | undefined;
  /** @internal Whether its own code is still running. */ isOpen = true;
  /** @internal Its own code, and each thread that it has started. */ private holders = 1;
  /** @internal */ private stopListeners: Set<(stop: Stopped) => void> | undefined;
  /** @internal */ private watcher: (() => void) | undefined;
  /** @internal */ private controller: AbortController | undefined;

  /** @internal It throws unless the work may begin now. */
  constructor(grant: Grant, label: string, terms?: string) {
    this.grant = grant;
    this.label = label;
    this.outer = enclosing(grant);
    const plain = terms ? -1 : quickBegin(grant.handle, numberOf(label));
    this.handle = plain >= 0 ? plain : native.begin(grant.handle, label, this.outer?.handle, terms);
  }

  /** @internal This makes it a `Block`. */
  get action(): Action {
    return this;
  }

  /** Aborts, with the `Stopped`, at a stop that comes while the action runs. A pause leaves it alone. */
  get signal(): AbortSignal {
    if (!this.controller) {
      const controller = new AbortController();
      this.controller = controller;
      this.onStop((stop) => controller.abort(stop));
    }
    return this.controller.signal;
  }

  /** Throws `Stopped` or `Held` unless the next step may start. It works in a loop that never yields. */
  check(): void {
    this.grant.check();
  }

  /**
   * `await using` reads this just after its `await`, which is the one moment at which the action can
   * be made current for the rest of that block and for nobody else.
   */
  get [Symbol.asyncDispose](): () => Promise<void> {
    const before = storage.getStore();
    if (this.isOpen) storage.enterWith(this);
    return async () => {
      if (storage.getStore() === this) storage.enterWith(before);
      this.finish();
    };
  }

  /** @internal Gives the stop, if one has come. */
  finish(): Stopped | undefined {
    if (!this.isOpen) return this.grant.ended();
    this.isOpen = false;
    this.outer = stillOpen(this.outer);
    return this.letGo() ? undefined : this.ended();
  }

  /** @internal Gives the stop, if one has come. The bell may have yet to ring, so it tells the listeners. */
  ended(): Stopped | undefined {
    const stop = this.grant.ended();
    if (stop) this.watcher?.();
    return stop;
  }

  /** @internal Keeps it counted until the result is called. */
  hold(): () => void {
    let isHeld = true;
    this.holders++;
    return () => {
      if (isHeld) this.letGo();
      isHeld = false;
    };
  }

  /** @internal Gives whether the grant is known to pass. */
  private letGo(): boolean {
    if (--this.holders > 0) return false;
    if (this.watcher) this.grant.guard.bell.listeners.delete(this.watcher);
    return quickEnd(this.handle) >= 0;
  }

  /** @internal The listener is called once, perhaps at once. The result takes it away. */
  onStop(listener: (stop: Stopped) => void): () => void {
    const listeners = this.stopListeners ?? new Set();
    this.stopListeners = listeners.add(listener);
    this.watcher ??= () => {
      const stop = listeners.size > 0 && this.grant.ended();
      if (!stop) return;
      // Outside the action, so that a listener may start a process to clean up.
      for (const each of listeners) if (listeners.delete(each)) storage.run(undefined, each, stop);
    };
    if (this.holders > 0) this.grant.guard.bell.listeners.add(this.watcher);
    this.watcher();
    return () => listeners.delete(listener);
  }
}
