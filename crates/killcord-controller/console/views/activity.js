// The busiest tenants, tools and workers of the last minute.

import { get } from "../api.js";
import { stopButtons } from "../dialogs/stop.js";
import { live } from "../live.js";
import { address, here, link } from "../page.js";
import { may } from "../session.js";
import { badge, card, count, el, number } from "../ui.js";

/** @import { Busy, Target, Top } from "../types.js" */
/** @import { Child } from "../vendor/preact.js" */

const ROWS_PER_CARD = 6;
const ROWS_WHEN_NARROWED = 25;

/** @param {Busy} busy @param {number} highest The same for a whole card, so that rows compare. */
const trend = ({ trend }, highest) =>
  el(
    "svg.trend",
    {
      viewBox: `0 0 ${trend.length} 1`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Actions in each five seconds: ${trend.join(", ")}`,
    },
    trend.map((actions, x) => {
      const height = Math.max(actions / highest, actions ? 0.1 : 0.03);
      return el("rect", { x, y: 1 - height, width: 0.8, height });
    }),
  );

/**
 * @param {string} name
 * @param {{key: string | number, label: Child, busy: Busy, target: Target | false}[]} all
 * @param {number} most
 */
function busiest(name, all, most) {
  const rows = all.slice(0, most);
  const highest = Math.max(1, ...rows.flatMap(({ busy }) => busy.trend));
  // With keys, a row that moves takes its buttons with it.
  const row = (/** @type {(typeof rows)[0]} */ { key, label, busy, target }) =>
    el(
      "li",
      { key },
      el(
        "div.grows",
        label,
        el(
          "p.dim",
          `${busy.estimate ? "about " : ""}${count(busy.actions, "action")}`,
          busy.running > 0 && `, ${number(busy.running)} running`,
          busy.refused > 0 && [" ", badge("red", `${number(busy.refused)} refused`)],
        ),
      ),
      trend(busy, highest),
      target && stopButtons(target),
    );
  return card(
    name,
    el("ul.rows", rows.map(row)),
    all.length > most && el("p.dim", "Quieter ones are left out."),
  );
}

/** @param {Top} top @param {number} most */
function show(top, most) {
  const families = new Set(top.scopes.map(({ scope }) => scope.split("/")[0]));
  // A card keeps its place, however the counts move.
  const inOrder = [...new Set(["tenants", "tools", ...[...families].sort()])].filter((family) =>
    families.has(family),
  );
  const scopes = (/** @type {string} */ family) =>
    top.scopes
      .filter(({ scope }) => scope.split("/")[0] === family)
      .map((busy) => ({
        key: busy.scope,
        label: link(address("activity", { scope: busy.scope }), busy.scope),
        busy,
        target: may("stop", busy.scope) && { scope: busy.scope },
      }));
  const workers = top.workers.map((busy) => ({
    key: busy.serial,
    label: link(address("fleet", { find: busy.name }), busy.name),
    busy,
    target: may("stop") && { worker: busy.name },
  }));
  return [
    top.partial && el("p.warning", "Some workers' counts are missing."),
    el("p.dim", `${count(top.total.actions, "action")} in the last minute, busiest first.`),
    el(
      "div.cards",
      inOrder.map((family) => busiest(family, scopes(family), most)),
      workers.length > 0 && busiest("Workers", workers, most),
    ),
  ];
}

export function activityView() {
  const { scope } = here().asked;
  /** @param {AbortSignal} cancelled @returns {Promise<Top>} */
  const load = (cancelled) => get("top", { scope, limit: 200 }, cancelled);
  return [
    !!scope &&
      el(
        "div.heading",
        el("h2", `Activity within ${scope}`),
        link(address("activity"), "Show all"),
      ),
    live(`top ${scope}`, { load, pause: () => 2000 }, (top) =>
      show(top, scope ? ROWS_WHEN_NARROWED : ROWS_PER_CARD),
    ),
  ];
}
