import type { ActionOptions } from "./action.js";
import { current, currentGrant } from "./context.js";
import type { Grant } from "./grant.js";
import { isAsyncGeneratorFunction, lazily, newLayer, perform } from "./perform.js";

export interface GuardedOptions extends Omit<ActionOptions, "signal"> {
  /** Added to the current grant. */
  scope?: string;
}

/** For an `async function*`. Each generator is an action under the grant that was current when it was made. */
export function guarded<This, Given extends unknown[], G extends AsyncGenerator>(
  work: (this: This, ...given: Given) => G,
  options?: GuardedOptions,
): (this: This, ...given: Given) => G;
/** Makes each call an action under the current grant. */
export function guarded<This, Given extends unknown[], T>(
  work: (this: This, ...given: Given) => T,
  options?: GuardedOptions,
): (this: This, ...given: Given) => Promise<Awaited<T>>;
export function guarded(
  work: (...given: unknown[]) => unknown,
  { scope, ...options }: GuardedOptions = {},
): (...given: unknown[]) => unknown {
  const layer = newLayer();
  function call(self: unknown, given: unknown[], around: Grant = current()): unknown {
    const grant = scope === undefined ? around : around.derive(scope);
    return perform(grant, work.name || "action", () => work.apply(self, given), options, layer);
  }
  return function (this: unknown, ...given) {
    const grant = currentGrant();
    const start = async (): Promise<unknown> => call(this, given, grant);
    return isAsyncGeneratorFunction(work) ? lazily(start) : start();
  };
}
