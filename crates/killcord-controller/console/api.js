/**
 * @typedef {"waiting" | "lapsed" | "draining" | "stopped"} Standing
 * @typedef {{serial: number, name: string, state: Standing, mode?: string, lease_ends_ms?: number,
 *   note?: string}} Unconfirmed
 * @typedef {{epoch: number, id: string, kind: string, scope: string, lifted: boolean, matched: boolean,
 *   state: "committed" | "fenced" | "stopped", fenced_ms: number | null, stopped_ms: number | null,
 *   last_answer_ms?: number, counts: Record<Standing, number>, unconfirmed: Unconfirmed[],
 *   observers?: number, observers_since?: number, worker?: string,
 *   forgotten: string[], near?: {scopes: string[]}, at: string, by: string, reason: string}} Verdict
 * @typedef {{serial: number, name: string, scopes: string[], presence: string}} Hit
 * @typedef {{scope: string, workers: Hit[], workers_total: number, watchers: Hit[], watchers_total: number,
 *   agents: string[], agents_total: number, near: {scopes: string[]} | null}} Preview
 * @typedef {{scope: string, workers: number, silent: number, is_leaf: boolean, omitted: number,
 *   held_by: "stop" | "pause" | null}} Branch
 * @typedef {{epoch: number, kind: string, at: string, by: string, reason: string, scope?: string,
 *   name?: string, lifts?: number[], workers?: string[], verdict?: Verdict,
 *   budget?: {name: string, scope: string}}} LogLine
 */

const KEY = "killcord-token";

/** The token travels only in a header, which no other site can make a browser send. */
export const token = {
  get: () => sessionStorage.getItem(KEY),
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem(KEY, secret.trim()),
  clear: () => sessionStorage.removeItem(KEY),
};

export class Failure extends Error {
  /** @param {string} message @param {number} status Zero if no controller answered. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const failure = (error) =>
  error instanceof Failure ? error : new Failure(String(error), 0);

/** @param {string} route @param {RequestInit} request @param {number} patience */
async function call(route, request, patience) {
  const headers = { authorization: `Bearer ${token.get()}`, "killcord-from": "console" };
  const silent = () => Promise.reject(new Failure("the controller did not answer", 0));
  const response = await fetch(`v1/${route}`, {
    ...request,
    headers,
    signal: AbortSignal.timeout(patience),
  }).catch(silent);
  const body = await response.json().catch(silent);
  if (!response.ok) throw new Failure(body.error?.message ?? response.statusText, response.status);
  return body;
}

/** @param {string} route @param {Record<string, string>} [query] @param {number} [patience] */
export const get = (route, query = {}, patience = 5000) =>
  call(`${route}?${new URLSearchParams(query)}`, {}, patience);

/** @param {string} route @param {object} body */
export const post = (route, body) =>
  call(route, { method: "POST", body: JSON.stringify(body) }, 8000);
