// Requests to the controller that served the page.

/** @import { Status } from "./types.js" */

const KEY = "killcord-token";
const PATIENCE_MS = 10_000;
/** A browser has six connections to a host, and a stop must never wait for one. */
const MOST_READS = 4;

/** It travels only in a header, which no other site can make a browser send. */
export const token = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),
  /** @param {string} secret */
  keepInThisTab: (secret) => sessionStorage.setItem(KEY, secret),
  /** For a sign-in, which expires. A link from a chat then works while the provider is down. */
  keepInEveryTab: (/** @type {string} */ secret) => localStorage.setItem(KEY, secret),
  clear: () => (sessionStorage.getItem(KEY) ? sessionStorage : localStorage).removeItem(KEY),
};

export class Failure extends Error {
  /**
   * @param {string} message
   * @param {number} [status] Zero if no controller answered.
   * @param {string} [code]
   */
  constructor(message, status = 0, code = "") {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** The controller said no, so nothing was done and asking again is no use. */
  get isRefusal() {
    return this.status >= 400 && this.status < 500 && this.status !== 429;
  }
}

/** @param {unknown} error */
export const failure = (error) => (error instanceof Failure ? error : new Failure(String(error)));

/** Fires `refused` when the controller no longer takes the token. */
export const events = new EventTarget();

/**
 * @param {string} method
 * @param {string} route
 * @param {object} [body]
 * @param {AbortSignal} [cancelled]
 */
export async function call(method, route, body, cancelled) {
  const secret = token.get();
  const silent = () => Promise.reject(new Failure("the controller did not answer"));
  const timeout = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`v1/${route}`, {
    method,
    headers: { "killcord-from": "console", ...(secret && { authorization: `Bearer ${secret}` }) },
    body: JSON.stringify(body),
    signal: cancelled ? AbortSignal.any([cancelled, timeout]) : timeout,
  }).catch(silent);
  const reply = await response.json().catch(silent);
  if (response.ok) return reply;
  const message = reply.error?.message ?? response.statusText;
  if (response.status === 401 && secret === token.get())
    events.dispatchEvent(new CustomEvent("refused", { detail: message }));
  throw new Failure(message, response.status, reply.error?.code);
}

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */

/** @param {Query} query */
export const encode = (query) =>
  String(
    new URLSearchParams(
      Object.entries(query).flatMap(([name, value]) => (value == null ? [] : [[name, `${value}`]])),
    ),
  );

/** @type {Set<Promise<unknown>>} */
const reads = new Set();

/** @param {string} route @param {Query} [query] @param {AbortSignal} [cancelled] */
export async function get(route, query = {}, cancelled = undefined) {
  while (reads.size >= MOST_READS) await Promise.race(reads);
  const reply = call("GET", `${route}?${encode(query)}`, undefined, cancelled);
  /** @type {Promise<unknown>} */
  const ended = reply.catch(() => {}).then(() => reads.delete(ended));
  reads.add(ended);
  return reply;
}

/** @param {string} route @param {object} body */
export const post = (route, body) => call("POST", route, body);

/**
 * A controller without its store answers from what it last knew, which must not pass for current.
 * @param {Query} query
 * @param {AbortSignal} cancelled
 * @returns {Promise<Status>}
 */
export async function getStatus(query, cancelled) {
  const status = await get("status", query, cancelled);
  if (status.trouble) throw new Failure(status.trouble.message, 503);
  return status;
}
