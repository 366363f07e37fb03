// Keeps a part of the page current, and marks it when it may not be.

import { failure } from "./api.js";
import { el, sleep, time } from "./ui.js";
import { Component, h } from "./vendor/preact.js";

/** @import { Failure } from "./api.js" */
/** @import { Child } from "./vendor/preact.js" */

/** Longer than a slow link takes over one reply. */
const FRESH_FOR_MS = 6000;

/**
 * @template T
 * @typedef {object} Feed
 * @property {T | undefined} data The last that came.
 * @property {Failure | null} error Set when `data` is missing for a reason, or may be out of date.
 * @property {number} heardAt
 */

/**
 * @template T
 * @typedef {object} Source
 * @property {(cancelled: AbortSignal) => Promise<T>} load
 * @property {(data: T | undefined) => number} [pause] The milliseconds between loads.
 * @property {T} [first] What is already known.
 */

/** @type {Set<{start(): void}>} */
const shown = new Set();

/** After a change. A reply that is on its way may be from before it, and is dropped. */
export function reloadAll() {
  for (const part of shown) part.start();
}

/**
 * @template T
 */
class Polled extends Component {
  /** Preact sets these. */
  props = /** @type {Source<T> & {show: (feed: Feed<T>) => Child}} */ ({});
  /** @type {T | undefined} */
  data;
  /** @type {Failure | null} */
  error = null;
  heardAt = Date.now();
  running = new AbortController();

  componentDidMount() {
    shown.add(this);
    this.start();
  }

  componentWillUnmount() {
    shown.delete(this);
    this.running.abort();
  }

  async start() {
    this.running.abort();
    this.running = new AbortController();
    const { signal } = this.running;
    for (let failures = 0; !signal.aborted; ) {
      try {
        const data = await this.props.load(signal);
        if (signal.aborted) return;
        [this.data, this.error, this.heardAt, failures] = [data, null, Date.now(), 0];
      } catch (thrown) {
        if (signal.aborted) return;
        // One failure may be one controller's, behind a proxy that has others.
        if (++failures > 1 || failure(thrown).isRefusal) this.error = failure(thrown);
      }
      this.forceUpdate();
      await sleep(failures === 1 ? 200 : (this.props.pause?.(this.data) ?? 1000));
    }
  }

  render() {
    // This covers a network that has gone silent, and a tab that was asleep.
    const isSilent = Date.now() - this.heardAt > FRESH_FOR_MS;
    const error = this.error ?? (isSilent ? failure("the controller has gone silent") : null);
    this.data ??= this.props.first;
    return this.props.show({ data: this.data, error, heardAt: this.heardAt });
  }
}

/**
 * A new `key` starts afresh, so that the answer to one question is never shown under another.
 * @template T
 * @param {string} key
 * @param {Source<T>} source
 * @param {(feed: Feed<T>) => Child} show
 */
export const polled = (key, source, show) =>
  h(/** @type {new () => Polled<T>} */ (Polled), { key, ...source, show });

/**
 * What is old stays in view, without its colours and under a warning.
 * @template T
 * @param {Feed<T>} feed
 * @param {(data: T) => Child} show
 */
export function showFeed({ data, error, heardAt }, show) {
  if (data === undefined)
    return error ? el("p.error", `Cannot show this: ${error.message}.`) : el("p.dim", "Asking…");
  const when = time(new Date(heardAt).toISOString());
  return el(
    "div.feed",
    !!error && el("p.warning", `Not live. This is how it was at ${when}, and it may have changed.`),
    el(error ? "div.feed.old" : "div.feed", show(data)),
  );
}

/**
 * @template T
 * @param {string} key
 * @param {Source<T>} source
 * @param {(data: T) => Child} show
 */
export const live = (key, source, show) => polled(key, source, (feed) => showFeed(feed, show));
