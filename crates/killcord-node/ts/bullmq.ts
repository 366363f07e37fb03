// For BullMQ: `sendTickets(queue)` in publishers, and `guardProcessor` in consumers.

import { setTimeout as sleep } from "node:timers/promises";
import type { Action } from "./action.js";
import { BY_NAME } from "./client.js";
import { currentGrant, storage } from "./context.js";
import { described, Held, Invalid, refusalIn, Stopped } from "./errors.js";
import type { Grant } from "./grant.js";
import type { Guard } from "./guard.js";
import { native } from "./native.js";
import { newLayer, perform } from "./perform.js";
import { either } from "./tools.js";

export interface ProcessorOptions {
  /** How long a held job waits before it goes back on the queue, in milliseconds. The default is 0. */
  wait?: number;
  /** Whether a job without a ticket fails, in place of running under a fresh grant. */
  requireTickets?: boolean;
}

/** A job's options are stored with it, and unlike its data are never replaced. */
type Options = { killcordTicket?: string };
type NewJob = { opts?: Options; children?: NewJob[] };
type Method = (...given: unknown[]) => Promise<unknown>;

interface Job {
  name: string;
  id?: string;
  opts: object;
  moveToDelayed(timestamp: number, token?: string): Promise<void>;
}

interface Worker {
  closing?: unknown;
  isPaused(): boolean;
  pause(doNotWaitForActive: boolean): Promise<void>;
  resume(): unknown;
}

const BETWEEN_LOOKS = 100;
const TRY_AGAIN_AFTER = 1000;
// A ticket newer than the consumer's view needs one renewal.
const RENEWAL_PATIENCE = 2000;
const LAYER = newLayer();

/** The ticket of the job that each action runs, which lacks the consumer's own scopes. */
const jobTickets = new WeakMap<Action, string>();

/** A consumer passes on none of its own scopes, since the work may run on another. */
function ticketToPassOn(): string | undefined {
  const grant = currentGrant();
  for (let action = storage.getStore()?.action; grant && action; action = action.outer) {
    const ticket = jobTickets.get(action);
    if (ticket) return native.rebaseTicket(grant.ticket, action.grant.ticket, ticket);
  }
  return grant?.ticket ?? process.env.KILLCORD_TICKET;
}

function stampedOptions(options?: Options): Options | undefined {
  const [given, own] = [options?.killcordTicket, ticketToPassOn()];
  // Replacing a ticket would launder the work.
  const killcordTicket = given && own ? native.joinTickets(given, own) : own;
  return killcordTicket ? { ...options, killcordTicket } : options;
}

function stamped(job: NewJob): NewJob {
  const children = job.children && { children: job.children.map(stamped) };
  return { ...job, opts: stampedOptions(job.opts), ...children };
}

/** Puts the current grant's ticket on each job that a `Queue` or a `FlowProducer` adds. Returns it. */
export function sendTickets<Q extends { add: unknown; addBulk: unknown }>(queue: Q): Q {
  const [add, addBulk] = [queue.add, queue.addBulk].map((it) => (it as Method).bind(queue));
  return Object.assign(queue, {
    add: async (first: string | NewJob, second: unknown, options?: Options) =>
      typeof first === "string"
        ? add(first, second, stampedOptions(options))
        : add(stamped(first), second),
    addBulk: async (jobs: NewJob[], ...others: unknown[]) => addBulk(jobs.map(stamped), ...others),
  });
}

/** BullMQ knows its own errors by their names too, so this package need not import it. */
function named(name: "UnrecoverableError" | "DelayedError", message: string): Error {
  return Object.assign(new Error(`killcord: ${message}`), { name });
}

function isFree(guard: Guard): boolean {
  try {
    guard.grant().check();
    return true;
  } catch {
    return false;
  }
}

/** A consumer that can run nothing would go on taking jobs ahead of the others. */
async function pauseUntilFree(guard: Guard, worker: Worker): Promise<void> {
  try {
    if (worker.isPaused()) return;
    const { pause } = worker;
    let isWanted = false;
    await worker.pause(true);
    // A pause that the application asks for meanwhile is not ours to lift.
    worker.pause = (...given) => {
      isWanted = true;
      return pause.apply(worker, given);
    };
    while (!worker.closing && !isFree(guard)) await sleep(BETWEEN_LOOKS, null, { ref: false });
    worker.pause = pause;
    if (!worker.closing && !isWanted) await worker.resume();
  } catch (error) {
    guard.log(`the BullMQ worker could not be paused and resumed: ${error}`);
  }
}

async function redeem(guard: Guard, ticket: string, wait: number): Promise<Grant> {
  const unheard = native.unheardScope(guard.handle, ticket);
  if (unheard) {
    const trouble = `it leaves jobs queued, since it would not hear of a stop on ${unheard}. Allow that scope in its token, and in \`watch\``;
    native.reportTrouble(guard.handle, trouble);
    if (guard.mode !== "observe") {
      guard.log(trouble);
      throw new Held(trouble);
    }
  }
  return guard.redeem(ticket, { wait }).catch((error) => {
    if (!(error instanceof Held) || error.epoch) throw error;
    return guard.redeem(ticket, { wait: RENEWAL_PATIENCE });
  });
}

/** Why the job has no ticket that could ever pass, if that is so. */
function flawIn(ticket: string | undefined, isRequired: boolean): string | undefined {
  if (ticket === undefined) {
    return isRequired ? "the job has no ticket, and this consumer requires one" : undefined;
  }
  try {
    native.joinTickets(ticket, ticket);
    return undefined;
  } catch (error) {
    return (error as Invalid).message;
  }
}

/** Makes each job an action under its ticket. A stopped job fails for good, and a held one is put back. */
export function guardProcessor<J extends Job, T>(
  guard: Guard,
  processor: (job: J, token: string | undefined, signal: AbortSignal) => Promise<T>,
  { wait = 0, requireTickets = false }: ProcessorOptions = {},
): (job: J, token?: string, signal?: AbortSignal) => Promise<T> {
  if (typeof processor !== "function") throw new Invalid("`guardProcessor` takes a function");
  return async (job, token, signal) => {
    let ticket = (job.opts as Options).killcordTicket;
    const flaw = flawIn(ticket, requireTickets);
    if (flaw) {
      if (["enforce", "fail-open"].includes(guard.mode)) throw named("UnrecoverableError", flaw);
      guard.log(`the job ${job.id} would have failed: ${flaw}`);
      ticket = undefined;
    }
    let running: Grant | undefined;
    try {
      const grant = ticket === undefined ? guard.grant() : await redeem(guard, ticket, wait);
      const run = (action: Action): Promise<T> => {
        running = grant;
        ticket ??= grant.ticket;
        jobTickets.set(action, ticket);
        return processor(job, token, either(action.signal, signal));
      };
      return await perform(grant, `${job.name}[${job.id}]`, run, { wait }, LAYER);
    } catch (error) {
      const refusal = refusalIn(error);
      if (!refusal || (running && refusal instanceof Held)) throw error;
      if (refusal instanceof Stopped) {
        const ofTicket = ticket && native.ticketRefusal(guard.handle, ticket);
        const isOfConsumer = !running || running.ended() || refusal.scope?.startsWith(BY_NAME);
        const stop = ofTicket ? (described(ofTicket) as Stopped) : !isOfConsumer && refusal;
        // Without an epoch the ticket may only be ahead of the view, unless redeeming found the same.
        if (stop && (stop.epoch || stop.message === refusal.message)) {
          throw named("UnrecoverableError", stop.message);
        }
      }
      await job.moveToDelayed(Date.now() + TRY_AGAIN_AFTER, token);
      // A job's `queue` is the worker that took it.
      if (!isFree(guard)) pauseUntilFree(guard, (job as unknown as { queue: Worker }).queue);
      throw named("DelayedError", refusal.message);
    }
  };
}
