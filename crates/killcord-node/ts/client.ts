// The operator's commands, for scripts and monitors.

import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Invalid, milliseconds, Unreachable } from "./errors.js";
import { native } from "./native.js";

/** A scope, everything, or the workers of one name. */
export type Target = string | { all: true } | { worker: string };

export interface HoldOptions {
  reason?: string;
  /** With the same id, a repeat changes nothing. */
  id?: string;
  /** How long to wait for the verdict to settle. The default is until every lease has ended. */
  timeout?: number;
}

/** The API's JSON, of which these are the main fields. */
export interface Verdict {
  [field: string]: unknown;
  epoch: number;
  id: string;
  kind: "stop" | "pause" | "drill";
  scope: string;
  state: "committed" | "fenced" | "stopped";
  lifted: boolean;
  matched: boolean;
  counts: Record<"waiting" | "lapsed" | "draining" | "stopped", number>;
  observers?: number;
  leases_end_ms: number;
}

export interface Status {
  [field: string]: unknown;
  stops: Verdict[];
  stops_cursor: number | null;
  workers: Record<string, unknown>[];
  workers_cursor: number | null;
  trouble: { code: string; message: string } | null;
}

/** How the scope of a stop on a worker's name begins. */
export const BY_NAME = "@worker/";
// Time, after the last lease ends, for the verdict to be stored and fetched.
const SLACK = 2000;
const MOST_PER_REQUEST = 1000;

function warn(line: string): void {
  console.warn(`killcord: ${line}`);
}

function scopeOf(target: Target): string {
  if (typeof target === "string" && target.trim() !== "*") return target;
  const { all, worker, ...others } = Object(target) as { all?: unknown; worker?: unknown };
  if (Object.keys(others).length === 0) {
    if (all === true && worker === undefined) return "*";
    if (all === undefined && typeof worker === "string") {
      return BY_NAME + native.segment(worker.trim());
    }
  }
  throw new Invalid("give a scope, `{ all: true }` or `{ worker: name }`");
}

/** Calls a controller. */
export class Client {
  /** @internal */ private readonly client: object;

  constructor({ url, token }: { url?: string; token?: string } = {}) {
    this.client = native.client(url, token);
  }

  /** Commits a stop, and gives its verdict. That is one stop's history, and outlasts a resume. */
  stop(target: Target, options: HoldOptions & { now?: boolean } = {}): Promise<Verdict> {
    return this.hold("stop", target, options);
  }

  /** Like `stop`, but the work goes on after the resume. */
  pause(target: Target, options: HoldOptions = {}): Promise<Verdict> {
    return this.hold("pause", target, options);
  }

  /** Whether it is proved, as of now, that no work there is running or can start. */
  async isStopped(
    target: string | { all: true },
    { allowUnmatched = false } = {},
  ): Promise<boolean> {
    return (await this.inForce({ covering: scopeOf(target) })).some(
      ({ kind, state, matched, observers_since }) =>
        kind === "stop" && state === "stopped" && (matched || allowUnmatched) && !observers_since,
    );
  }

  /** Lifts what was placed on exactly that target, or at those epochs. Gives the epochs lifted. */
  async resume(
    target: Target | number | number[],
    { reason }: { reason?: string } = {},
  ): Promise<number[]> {
    const epochs =
      typeof target === "number" || Array.isArray(target)
        ? [target].flat()
        : (await this.inForce({ on: scopeOf(target) })).map((stop) => stop.epoch);
    if (epochs.length === 0) warn(`nothing to lift on ${JSON.stringify(target)}`);
    const lifted = [];
    while (epochs.length > 0) {
      const request = { epochs: epochs.splice(0, MOST_PER_REQUEST), reason };
      type Resumed = { lifted: number[]; warnings?: string[] };
      const resumed = await this.call<Resumed>("POST", "/v1/resumes", request);
      lifted.push(...resumed.lifted);
      resumed.warnings?.forEach(warn);
    }
    return lifted;
  }

  /** A page of the stops in force and of the workers, for a scope or a worker's name. */
  status(
    about?: string,
    page: { limit?: number; stops_cursor?: number; workers_cursor?: number } = {},
  ): Promise<Status> {
    return this.call("GET", "/v1/status", { about, ...page });
  }

  /** The verdict of a stop or a pause, after waiting up to `wait` milliseconds for it to settle. */
  async verdict(epoch: number, { wait = 0 } = {}): Promise<Verdict> {
    const limit = milliseconds("wait", wait);
    return this.call("GET", `/v1/stops/${Number(epoch)}`, { wait: `${limit}ms` }, limit);
  }

  /** @internal */
  private async hold(kind: string, target: Target, options: HoldOptions): Promise<Verdict> {
    const { id = randomBytes(8).toString("hex"), timeout, ...others } = options;
    const [began, scope] = [performance.now(), scopeOf(target)];
    const limit = timeout === undefined ? undefined : milliseconds("timeout", timeout);
    const request = { ...others, id, ...(typeof target === "string" ? { scope } : target) };
    let verdict = await this.call<Verdict>("POST", `/v1/${kind}s`, request).catch((error) => {
      if (!(error instanceof Unreachable)) throw error;
      const advice = `the ${kind} is not known to be committed; repeat it with the id ${id}`;
      throw new Unreachable(`${advice}: ${error.message}`);
    });
    const until = began + (limit ?? verdict.leases_end_ms + SLACK);
    const awaited = ({ counts, observers = 0 }: Verdict): number =>
      counts.waiting + counts.draining - observers;
    while (!verdict.lifted && awaited(verdict) > 0 && performance.now() < until) {
      const wait = Math.max(0, Math.min(until - performance.now(), 1000));
      // In an outage the last verdict is still true.
      const newer = await this.verdict(verdict.epoch, { wait }).catch((error) =>
        error instanceof Unreachable ? sleep(100, verdict) : Promise.reject(error),
      );
      // After a recovery the same epoch could name another record.
      if (newer.id !== verdict.id) break;
      verdict = { warnings: verdict.warnings, near: verdict.near, ...newer };
    }
    const title = `${kind} ${verdict.epoch} on ${verdict.scope}`;
    if (verdict.lifted) {
      warn(`${title} has been lifted, so nothing is in force from it; use another id`);
    } else if (verdict.observers) {
      warn(`${title} does not bind the ${verdict.observers} workers that only observe`);
    } else if (!verdict.matched && !verdict.counts.waiting) {
      warn(`${title} matched nothing; check the scope`);
    }
    return verdict;
  }

  /** @internal */
  private async inForce(query: object): Promise<Verdict[]> {
    const stops = [];
    let cursor: number | undefined;
    do {
      const asked = { ...query, limit: MOST_PER_REQUEST, stops_cursor: cursor };
      const page: Status = await this.call("GET", "/v1/status", asked);
      if (page.trouble) throw new Unreachable(page.trouble.message);
      stops.push(...page.stops);
      cursor = page.stops_cursor ?? undefined;
    } while (cursor !== undefined);
    return stops;
  }

  /** @internal */
  private async call<T>(method: string, route: string, given: object, wait = 0): Promise<T> {
    const json = JSON.stringify(given);
    return JSON.parse(await native.call(this.client, method === "POST", route, json, wait));
  }
}
