// Stops and pauses whose outcome is not yet known. Each keeps its id until it is, through closed
// dialogs and reloads, so that sending it again makes no second one.

import { failure, post } from "./api.js";
import { isDialogOpen } from "./dialog.js";
import { reloadAll } from "./live.js";
import { title } from "./meaning.js";
import { tell } from "./notices.js";
import { address, go, link, redraw } from "./page.js";
import { button, el, sleep, targetName } from "./ui.js";

/** @import { Kind, Target, Verdict } from "./types.js" */
/**
 * @typedef {{now?: boolean, lock?: boolean, for?: string}} Terms
 * @typedef {object} Unsettled
 * @property {string} id
 * @property {{kind: Kind, target: Target, terms: Terms}} order
 * @property {string} reason
 * @property {string} view Where the page was.
 * @property {boolean} [isInDoubt] Some attempt may have been committed.
 * @property {string | null} problem Null while it is being sent.
 */

const KEY = "killcord-outbox";
/** Covers a controller that is restarting. Any later, and the sender must say that it is still wanted. */
const RETRY_FOR_MS = 5000;

/** @type {Unsettled[]} */
let outbox = JSON.parse(sessionStorage.getItem(KEY) ?? "[]");
for (const entry of outbox.filter(({ problem }) => problem === null))
  Object.assign(entry, { problem: "the page was reloaded before its reply came", isInDoubt: true });

/** A reply that has just come, for its verdict's view to start from. @type {Verdict | undefined} */
export let justSent;

/** @param {Unsettled[]} entries */
function save(entries) {
  outbox = entries;
  sessionStorage.setItem(KEY, JSON.stringify(outbox));
  redraw();
}

/** @param {Unsettled} entry */
const drop = (entry) => save(outbox.filter((other) => other !== entry));

/** @param {Unsettled} entry @param {Verdict} verdict */
function settle(entry, verdict) {
  if (!outbox.includes(entry)) return;
  drop(entry);
  justSent = verdict;
  const view = address(`stops/${verdict.epoch}`);
  if (location.hash === entry.view && !isDialogOpen()) go(view);
  else tell(link(view, title(verdict)), " was committed. Open it for its verdict.");
  if (entry.order.terms.for && verdict.locked)
    tell(`${title(verdict)} will not lift itself, since it takes two people to lift it.`);
  justSent = undefined;
  reloadAll();
}

/** @param {Verdict[]} inForce Shows which of them did commit. */
export function settleFrom(inForce) {
  for (const entry of outbox) {
    const verdict = inForce.find(({ id }) => id === entry.id);
    if (verdict) settle(entry, verdict);
  }
}

/** @param {Unsettled} entry @returns {Promise<Verdict | undefined>} */
async function deliver(entry) {
  const { kind, target, terms } = entry.order;
  Object.assign(entry, { problem: null, view: location.hash });
  save([...outbox.filter((other) => other !== entry), entry]);
  for (const began = Date.now(); outbox.includes(entry); await sleep(300)) {
    try {
      return await post(`${kind}s`, { ...target, ...terms, id: entry.id, reason: entry.reason });
    } catch (error) {
      const { isRefusal, message } = failure(error);
      entry.isInDoubt ||= !isRefusal;
      if (!isRefusal && Date.now() - began < RETRY_FOR_MS) continue;
      entry.problem = message;
      save(outbox);
      return;
    }
  }
}

/** @param {Unsettled["order"]} order @param {string} reason */
export async function send(order, reason) {
  const same = (/** @type {object} */ other) =>
    JSON.stringify(other).toLowerCase() === JSON.stringify(order).toLowerCase();
  const earlier = outbox.find((entry) => same(entry.order));
  const id = `${order.kind}-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
  /** @type {Unsettled} */
  const entry = earlier ?? { id, order, reason, view: "", problem: null };
  entry.reason = reason || entry.reason;
  const verdict = await deliver(entry);
  // The earlier one has come and gone, and this is a new wish.
  if (earlier && verdict?.lifted) {
    drop(entry);
    await send(order, reason);
  } else if (verdict) settle(entry, verdict);
}

/** @param {Unsettled} entry */
async function sendAgain(entry) {
  const verdict = await deliver(entry);
  if (verdict) settle(entry, verdict);
}

export const showOutbox = () =>
  outbox.map((entry) => {
    const what = `${entry.order.kind} on ${targetName(entry.order.target)}`;
    if (entry.problem === null)
      return el("div.notice", { role: "status" }, el("p", `Sending the ${what}…`));
    const outcome = entry.isInDoubt
      ? "is not known to be committed, and is safe to repeat"
      : "was refused";
    return el(
      "div.notice.failed",
      { role: "alert" },
      el("p", `The ${what} ${outcome}: ${entry.problem}.`),
      button("small", "Send again", () => sendAgain(entry)),
      button("small", "Dismiss", () => drop(entry)),
    );
  });
