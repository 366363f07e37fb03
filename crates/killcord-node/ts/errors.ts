/** Work may not start. Catching it gains nothing: a stopped grant never passes again. */
export class Refused extends Error {
  override name = "Refused";
  /** These three are those of the stop or the pause, if one is the cause. */
  declare readonly epoch?: number;
  declare readonly scope?: string;
  declare readonly reason?: string;
}

/** The grant will never pass again: a stop covers it, or its guard or its ledger is gone. */
export class Stopped extends Refused {
  override name = "Stopped";
}

/** A pause, a lapse or a budget. The work may begin afterwards. */
export class Held extends Refused {
  override name = "Held";
}

/** An allowance is on its way. Even a caller that waits for no hold waits for that. */
export class Fetching extends Held {}

/** A scope, a ticket, an address or another argument cannot be used. */
export class Invalid extends Error {
  override name = "Invalid";
}

/** A controller turned away the token, or what was asked with it. */
export class Denied extends Error {
  override name = "Denied";
}

/** No controller could answer. A command may or may not have been committed. */
export class Unreachable extends Error {
  override name = "Unreachable";
}

const KINDS = { Stopped, Held, Fetching, Invalid, Denied, Unreachable };
const MOST_SEARCHED = 100;

export function described(json: string): Error {
  const { kind, message, hold } = JSON.parse(json);
  return Object.assign(new KINDS[kind as keyof typeof KINDS](message), hold);
}

/** The addon's own errors are JSON. Any other comes of an argument with the wrong type. */
export function translated(error: unknown): Error {
  const { message } = error as Error;
  return message.startsWith("{") ? described(message) : new Invalid(message);
}

/** Looks inside the errors that frameworks wrap around others. A stop outranks a hold. */
export function refusalIn(error: unknown): Refused | undefined {
  const found = new Set([error]);
  for (const each of found) {
    if (typeof each !== "object" || each === null || found.size > MOST_SEARCHED) continue;
    const { cause, error, suppressed, errors } = each as Record<string, unknown>;
    for (const inner of [cause, error, suppressed, errors].flat()) found.add(inner);
  }
  const refusals = [...found].filter((each) => each instanceof Refused);
  return refusals.find((each) => each instanceof Stopped) ?? refusals[0];
}

/** Checks a time that a caller has given. Past the most that it returns, Node's timers fire at once. */
export function milliseconds(name: string, given: number): number {
  if (typeof given !== "number" || !(given >= 0)) {
    throw new Invalid(`${name} must be a number of milliseconds, not ${String(given)}`);
  }
  return Math.min(Math.ceil(given), 2 ** 31 - 1);
}
