import type { Action, ActionOptions } from "./action.js";
import { enclosing, storage } from "./context.js";
import { described, Invalid, Stopped } from "./errors.js";
import { bindGenerator } from "./follow.js";
import type { Guard } from "./guard.js";
import { native, quickCheck } from "./native.js";
import { begin, perform } from "./perform.js";

const collected = new FinalizationRegistry(native.release);

/** Authority for one unit of work. Once a stop has covered it, it never passes again. */
export class Grant {
  /** @internal */ readonly guard: Guard;
  /** @internal */ readonly handle: number;
  /** @internal */ private readonly parent: Grant | undefined;
  /** @internal */ private stop: Stopped | undefined;

  /** @internal */
  constructor(guard: Guard, handle: number, parent?: Grant) {
    this.parent = parent;
    this.guard = guard;
    this.handle = handle;
    collected.register(this, handle);
  }

  /** Throws `Stopped` or `Held` unless work may start now. It never waits. */
  check(): void {
    const refusal = quickCheck(this.handle) < 0 ? native.refusal(this.handle) : null;
    if (refusal !== null) throw described(refusal);
  }

  /** A grant for part of the work, which a stop on `scope` refuses too. It throws under one. */
  derive(scope: string): Grant {
    return new Grant(this.guard, native.derive(this.handle, scope), this);
  }

  /** This grant as text, for a queue message, a header or a child's environment. */
  get ticket(): string {
    return native.ticket(this.guard.handle, this.handle);
  }

  /** Makes this the current grant for `work`, for all that it starts, and for a generator that it returns. */
  run<T>(work: () => T): T {
    const block = { grant: this, action: enclosing(this) };
    return bindGenerator(storage.run(block, work), block);
  }

  /**
   * Waits out a hold, and runs `work` as an action. That lasts until its promise has settled, or the
   * stream or generator that it returns has ended. If a stop comes meanwhile, it rejects with `Stopped`.
   */
  action<T>(
    label: string,
    work: (action: Action) => T,
    options?: ActionOptions,
  ): Promise<Awaited<T>>;
  /** Waits out a hold, and begins an action for `await using`. */
  action(label?: string, options?: ActionOptions): Promise<Action>;
  action(
    label = "action",
    work?: ActionOptions | ((action: Action) => unknown),
    options?: ActionOptions,
  ): Promise<unknown> {
    try {
      if (typeof label !== "string" || work instanceof Promise) {
        throw new Invalid("`action` takes a label, and then a function that starts the work");
      }
      if (typeof work === "function") return Promise.resolve(perform(this, label, work, options));
      // Before Node 24 contexts are not followed until this is first called, which must precede the `await`.
      storage.run({}, () => {});
      return Promise.resolve(begin(this, label, work));
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** @internal */
  derivesFrom(other: Grant): boolean {
    return this === other || (this.parent?.derivesFrom(other) ?? false);
  }

  /** @internal The stop that has ended this grant, if one has. */
  ended(): Stopped | undefined {
    const refusal = this.stop || quickCheck(this.handle) >= 0 ? null : native.refusal(this.handle);
    // Under a pause this is asked often, and an error is slow to make.
    if (refusal?.includes('"kind":"Stopped"')) {
      const error = described(refusal);
      if (error instanceof Stopped) this.stop = error;
    }
    return this.stop;
  }
}
