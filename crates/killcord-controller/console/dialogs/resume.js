// Resuming, and what would still hold the work afterwards.

import { failure, get, getStatus, post } from "../api.js";
import { entered, form, openDialog } from "../dialog.js";
import { polled, showFeed } from "../live.js";
import { confirmed, isInForce, lifting, noteLifted, title, verdictBadge } from "../meaning.js";
import { tell } from "../notices.js";
import { address, go, link } from "../page.js";
import { mayLift, session } from "../session.js";
import { button, byline, el, field, targetName, targetOf, tick } from "../ui.js";

/** @import { Verdict } from "../types.js" */

const LISTED = 20;

/**
 * The other stops and pauses in force on the same work, and on parts of it.
 * @param {Verdict} verdict
 * @param {AbortSignal} cancelled
 */
export async function loadOthers({ epoch, scope, worker }, cancelled) {
  const about = worker ?? (scope === "*" ? null : scope);
  const [all, covering, around] = await Promise.all([
    getStatus({ limit: 2 }, cancelled),
    getStatus({ covering: scope, limit: LISTED }, cancelled),
    // A name that no worker has now may be no scope either.
    getStatus({ about, limit: LISTED }, cancelled).catch((error) =>
      error.isRefusal ? null : Promise.reject(error),
    ),
  ]);
  const isOther = (/** @type {Verdict} */ stop) => stop.epoch !== epoch;
  const isCovering = (/** @type {Verdict} */ stop) =>
    covering.stops.some((other) => other.epoch === stop.epoch);
  return {
    whole: covering.stops.filter(isOther),
    parts: (around?.stops ?? []).filter((stop) => isOther(stop) && !isCovering(stop)),
    elsewhere: all.stops.some(isOther),
    hasMore: !!(covering.stops_cursor || around?.stops_cursor),
  };
}

/** @param {Verdict} verdict */
const isTrip = ({ by }) => by.startsWith("(budget ");

/**
 * Work has several scopes, such as its tool's and its tenant's, so any other stop may be on one.
 * @param {Verdict} verdict
 * @param {boolean} elsewhere
 */
function consequence(verdict, elsewhere) {
  if (elsewhere)
    return ". Others are in force elsewhere, and still hold any work that has their scopes too.";
  if (isTrip(verdict)) return ".";
  return verdict.kind === "pause" ? ", so its work goes on." : ", so new work may start there.";
}

/**
 * @param {Verdict} verdict
 * @param {Awaited<ReturnType<typeof loadOthers>>} others
 */
export function showOthers(verdict, others) {
  const [whole, parts] = [others.whole.filter(isInForce), others.parts.filter(isInForce)];
  const name = targetName(targetOf(verdict));
  const list = (/** @type {string} */ words, /** @type {Verdict[]} */ stops) =>
    stops.length > 0 && [
      el("p.warning", words),
      el(
        "ul.rows.names",
        stops.map((stop) =>
          el("li", link(address(`stops/${stop.epoch}`), title(stop)), verdictBadge(stop)),
        ),
      ),
    ];
  const isFree = whole.length + parts.length === 0 && !others.hasMore;
  return [
    list(`Work in ${name} stays held, since it is still covered by:`, whole),
    list(`${verdict.worker ? "All or part" : "Part"} of its work is still covered by:`, parts),
    others.hasMore && el("p.dim", "More are in force than are listed here."),
    isFree &&
      el("p", `No other stop or pause is on ${name}${consequence(verdict, others.elsewhere)}`),
    isTrip(verdict) &&
      el("p.warning", "While its budget is spent, work waits for the next window or for a reset."),
  ];
}

/** @param {Verdict} verdict @param {Record<string, string>} values */
async function resume(verdict, { reason, override }) {
  try {
    const resumed = await post("resumes", {
      epochs: [verdict.epoch],
      reason,
      override: !!override,
    });
    noteLifted(verdict);
    for (const warning of resumed.warnings ?? []) tell(warning);
  } catch (error) {
    // The verdict's view shows a request that is waiting.
    if (failure(error).code !== "waiting") throw error;
  }
  go(address(`stops/${verdict.epoch}`));
}

/** @param {Verdict} verdict */
function confirmation({ locked, asked = [] }) {
  const person = session.me?.token.person;
  if (!locked) return { confirm: "Resume work", isOpen: true };
  if (entered().override) return { confirm: "Override and resume", isOpen: true };
  if (person && asked.some(({ by }) => by !== person))
    return { confirm: "Approve and resume", isOpen: true };
  return { confirm: "Ask for approval", isOpen: !!person && asked.length === 0 };
}

/** @param {Verdict} listed */
function reviewResume(listed) {
  const name = listed.worker ?? (listed.scope === "*" ? "everything" : listed.scope);
  const load = (/** @type {AbortSignal} */ cancelled) =>
    Promise.all([
      /** @type {Promise<Verdict>} */ (get(`stops/${listed.epoch}`, {}, cancelled)),
      loadOthers(listed, cancelled),
    ]);
  openDialog(() =>
    polled("resume", { load }, (feed) => {
      const verdict = feed.data?.[0] ?? listed;
      const { confirm, isOpen } = confirmation(verdict);
      const isTyped = entered().typed?.toLowerCase() === name.toLowerCase();
      return form(
        {
          title: `Resume ${targetName(targetOf(verdict))}?`,
          look: "resume",
          confirm,
          isReady: isOpen && isTyped && !!feed.data && !feed.error && isInForce(verdict),
          act: (values) => resume(verdict, values),
        },
        el(
          "p",
          isInForce(verdict) ? "This lifts " : "There is nothing left to lift: ",
          el("strong", title(verdict)),
          " ",
          verdictBadge(verdict),
        ),
        byline(verdict),
        el("p.dim", confirmed(verdict)),
        lifting(verdict),
        !!verdict.locked &&
          !session.me?.token.person &&
          el("p.warning", "A token counts as nobody. To be one of the two, sign in as yourself."),
        el(
          "div",
          { id: "afterwards" },
          el("h3", "Afterwards"),
          showFeed(feed, ([, others]) => showOthers(verdict, others)),
        ),
        field("Why is it safe now?", "reason", { autofocus: true, required: !!verdict.locked }),
        field(["To confirm, type ", el("code", name)], "typed"),
        !!verdict.locked &&
          mayLift("override", verdict) &&
          tick("Override: lift it alone, on the record", "override"),
      );
    }),
  );
}

/** @param {Verdict} verdict */
export const resumeButton = (verdict) =>
  isInForce(verdict) &&
  mayLift("resume", verdict) &&
  button(
    "small.resume",
    "Resume…",
    () => reviewResume(verdict),
    `Resume ${targetName(targetOf(verdict))}…`,
  );
