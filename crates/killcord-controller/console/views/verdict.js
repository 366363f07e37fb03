// One verdict, as it rises.

import { get } from "../api.js";
import { forgetButton } from "../dialogs/forget.js";
import { loadOthers, resumeButton, showOthers } from "../dialogs/resume.js";
import { stopButtons } from "../dialogs/stop.js";
import { live } from "../live.js";
import {
  confirmed,
  explain,
  isInForce,
  isLifted,
  isRising,
  lifting,
  meaning,
  title,
  total,
} from "../meaning.js";
import { tell } from "../notices.js";
import { justSent } from "../outbox.js";
import { may, seesAllOf } from "../session.js";
import { badge, button, byline, el, number, span, targetOf } from "../ui.js";

/** @import { Standing, Unconfirmed, Verdict } from "../types.js" */

const MOST_CELLS = 200;
/** @type {Record<Standing, {mark: string, tone: string}>} */
const STANDINGS = {
  stopped: { mark: "✓", tone: "green" },
  draining: { mark: "↓", tone: "amber" },
  lapsed: { mark: "!", tone: "amber" },
  waiting: { mark: "?", tone: "red" },
};

/**
 * Green is only for work that a stop in force has ended.
 * @param {Verdict} verdict
 * @param {Standing} standing
 */
function tone(verdict, standing) {
  if (standing !== "stopped") return STANDINGS[standing].tone;
  if (!isInForce(verdict) || !verdict.matched) return "grey";
  return verdict.kind === "pause" ? "blue" : "green";
}

/** @param {Verdict} verdict */
function cells(verdict) {
  const each = Math.ceil(total(verdict) / MOST_CELLS) || 1;
  const present = /** @type {Standing[]} */ (Object.keys(STANDINGS)).filter(
    (standing) => verdict.counts[standing] > 0,
  );
  const squares = (/** @type {Standing} */ standing) =>
    Array.from({ length: Math.ceil(verdict.counts[standing] / each) }, () =>
      el(`span.${tone(verdict, standing)}.${standing}`, STANDINGS[standing].mark),
    );
  const legend = (/** @type {Standing} */ standing) =>
    badge(
      tone(verdict, standing),
      `${number(verdict.counts[standing])} ${standing === "stopped" ? "confirmed" : standing}`,
    );
  return [
    el("div.cells", { "aria-hidden": true }, present.map(squares)),
    el(
      "p.heading",
      present.map(legend),
      each > 1 && el("span.dim", `Each square is up to ${each} workers.`),
    ),
  ];
}

/** @param {Verdict} verdict @param {Unconfirmed} worker */
function unconfirmedRow(verdict, worker) {
  const { serial, name, state, mode } = worker;
  const hasEnded = verdict.kind === "drill" || (verdict.kind === "pause" && isLifted(verdict));
  const isBeyondReach = state === "lapsed" || (state === "waiting" && mode === "fail-open");
  const mayForget = may("forget", verdict.worker ? undefined : verdict.scope);
  return el(
    "li",
    { key: serial },
    el(
      "div.grows",
      badge(tone(verdict, state), `${STANDINGS[state].mark} ${state}`),
      el("strong", name),
      el("p.dim", explain(verdict, worker)),
    ),
    isBeyondReach && !hasEnded && mayForget && forgetButton(worker),
  );
}

/** @param {number} epoch */
async function downloadReceipt(epoch) {
  try {
    const receipt = JSON.stringify(await get(`stops/${epoch}/receipt`), null, 2);
    const href = URL.createObjectURL(new Blob([receipt], { type: "application/json" }));
    const download = `killcord-receipt-${epoch}.json`;
    Object.assign(document.createElement("a"), { href, download }).click();
  } catch (error) {
    tell(`There is no receipt for ${epoch}: ${/** @type {Error} */ (error).message}.`);
  }
}

/** @param {Verdict} verdict */
function show(verdict) {
  const { word, tone, says } = meaning(verdict);
  const { epoch, counts, unconfirmed, within = ["*"] } = verdict;
  const isProved = isInForce(verdict) && verdict.matched && !verdict.observers_since;
  const took = isProved ? (verdict.stopped_ms ?? verdict.fenced_ms) : null;
  const unnamed = total(verdict) - counts.stopped - unconfirmed.length;
  const mayEscalate =
    isInForce(verdict) &&
    (verdict.kind === "pause" || (isRising(verdict) && !verdict.now)) &&
    may("stop", verdict.worker ? undefined : verdict.scope);
  const others = { load: (/** @type {AbortSignal} */ cancelled) => loadOthers(verdict, cancelled) };
  return el(
    `section.card.verdict.${tone}-edge`,
    { id: "verdict" },
    el("h2", title(verdict), verdict.now && ", with no grace"),
    el(
      "p",
      el(`span.state.${tone}`, { role: "status" }, word),
      took !== null && ` after ${span(took)}`,
      ` · ${confirmed(verdict)}`,
    ),
    el("p", says),
    isLifted(verdict) && live(`others ${epoch}`, others, (found) => showOthers(verdict, found)),
    byline(verdict),
    !!verdict.lifted_by && el("p.dim", `Lifted at ${verdict.lifted_by}`),
    lifting(verdict),
    cells(verdict),
    verdict.troubles?.map((trouble) => el("p.error", trouble)),
    el(
      "ul.rows",
      unconfirmed.map((worker) => unconfirmedRow(verdict, worker)),
      unnamed > 0 && el("li.dim", `And ${number(unnamed)} more.`),
    ),
    el(
      "div.heading",
      mayEscalate && stopButtons(targetOf(verdict), ["stop"]),
      resumeButton(verdict),
      (verdict.worker ? within : [verdict.scope]).every(seesAllOf) &&
        button("small", "Download receipt", () => downloadReceipt(epoch)),
    ),
  );
}

/** @param {string} item The epoch, as the address has it. */
export const verdictView = (item) =>
  live(
    `verdict ${item}`,
    {
      first: `${justSent?.epoch}` === item ? justSent : undefined,
      load: (cancelled) => get(`stops/${encodeURIComponent(item)}`, {}, cancelled),
      pause: (verdict) => (verdict && isRising(verdict) ? 200 : 1000),
    },
    show,
  );
