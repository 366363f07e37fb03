// The budgets, and how much of each is used.

import { get } from "../api.js";
import { editBudget, removeBudget, resetBudget } from "../dialogs/budget.js";
import { live } from "../live.js";
import { address, link } from "../page.js";
import { may } from "../session.js";
import { button, card, count, el, number, time } from "../ui.js";

/** @import { Budget } from "../types.js" */

const COUNTS_SHOWN = 10;

/** @param {Budget} budget */
const mayChange = ({ scope, each }) => may("budget", scope) && (!each || may("budget", each));

/** @param {Budget} budget @param {Budget["counts"][0]} account */
function accountRow(budget, { scope, spent, given_out, lost, trip }) {
  const { limit, unit, name, each } = budget;
  const bounds = { value: spent + lost, max: limit, high: limit * 0.8, optimum: 0 };
  const reset = () => resetBudget(budget, scope);
  return el(
    "li",
    { key: scope },
    el(
      "div.grows",
      el("strong", scope),
      !!trip && link(address(`stops/${trip}`), `reached it at epoch ${trip}`),
      el("meter", { ...bounds, "aria-label": `Used by ${scope}` }),
      el(
        "p.dim",
        `${number(spent)} of ${number(limit)} ${unit} used`,
        given_out > 0 && `; up to ${number(given_out)} more that workers hold`,
        lost > 0 && `; ${number(lost)} lost with workers`,
      ),
    ),
    !!each && mayChange(budget) && button("small", "Reset…", reset, `Reset ${name} for ${scope}…`),
  );
}

/** @param {Budget} budget */
function budgetCard(budget) {
  const { name, terms, counts, counts_total, unbound, unbound_total, warnings } = budget;
  const quieter = counts_total - counts.length;
  return card(
    name,
    el("p", terms),
    el("p.dim", `This window ends at ${time(budget.window_ends_at)}.`),
    warnings.map((warning) => el("p.warning", warning)),
    unbound_total > 0 &&
      el(
        "p.warning",
        `It cannot bind ${count(unbound_total, "worker")}, such as ${unbound[0].name}: ${unbound[0].why}.`,
      ),
    el(
      "ul.rows",
      counts.map((account) => accountRow(budget, account)),
      counts_total === 0 && el("li.dim", "Nothing is used yet in this window."),
      quieter > 0 && el("li.dim", `And ${number(quieter)} that have used less.`),
    ),
    mayChange(budget) &&
      el(
        "div.heading",
        button("small", "Change…", () => editBudget(budget), `Change ${name}…`),
        button("small", "Reset all…", () => resetBudget(budget, null), `Reset ${name}…`),
        button("small", "Remove…", () => removeBudget(budget), `Remove ${name}…`),
      ),
  );
}

/** @param {AbortSignal} cancelled @returns {Promise<{budgets: Budget[]}>} */
const load = (cancelled) => get("budgets", { limit: COUNTS_SHOWN }, cancelled);

export const budgetsView = () => [
  el(
    "div.heading",
    el("h2", "Budgets"),
    may("budget") && button("small", "Set a budget…", () => editBudget(null)),
  ),
  live("budgets", { load }, ({ budgets }) =>
    budgets.length > 0
      ? el("div.cards", { id: "budgets" }, budgets.map(budgetCard))
      : el(
          "p.dim",
          "There is none. A budget bounds what may be done or spent in a window of time.",
        ),
  ),
];
