// Setting, resetting and removing a budget.

import { call, Failure, get, post } from "../api.js";
import { form, openDialog } from "../dialog.js";
import { el, field } from "../ui.js";

/** @import { Budget } from "../types.js" */

const THEN = {
  notify: "notify: only tell people",
  wait: "wait: hold work until the next window",
  pause: "pause whoever reached it",
  stop: "stop whoever reached it",
};

/** @param {Budget | null} present @param {Record<string, string>} values */
async function set(present, { limit, each, unit, ...terms }) {
  if (!present && (await get("budgets", { name: terms.name, limit: 1 })).budgets.length > 0)
    throw new Failure(`a budget is already named ${terms.name}; change that one`, 409);
  const optional = { each: each || null, unit: unit || null, at: present?.at };
  await post("budgets", { ...terms, ...optional, limit: Number(limit) });
}

/** @param {Budget | null} present */
export function editBudget(present) {
  /** @param {string} label @param {keyof Budget} name @param {object} attributes */
  const term = (label, name, attributes) =>
    field(label, name, { defaultValue: present?.[name] ?? "", ...attributes });
  const options = Object.entries(THEN).map(([value, words]) =>
    el("option", { value, defaultSelected: value === present?.then }, words),
  );
  openDialog(() =>
    form(
      {
        title: present ? `Change the budget ${present.name}` : "Set a budget",
        look: "plain",
        confirm: "Set budget",
        act: (values) => set(present, values),
      },
      term("Name", "name", { placeholder: "emails", required: true, readOnly: !!present }),
      term("Scope", "scope", { placeholder: "tools/send_email", required: true }),
      term("Counted for each child of", "each", { placeholder: "nothing, or such as tenants" }),
      el(
        "div.pair",
        term("Limit", "limit", { type: "number", min: 0, step: "any", required: true }),
        term("Unit", "unit", { placeholder: "actions" }),
      ),
      term("Per", "per", { placeholder: "1h", required: true }),
      el("label", el("span", "At the limit"), el("select", { name: "then" }, options)),
    ),
  );
}

/** @param {Budget} budget @param {string | null} scope Null for every count. */
export const resetBudget = ({ name }, scope) =>
  openDialog(() =>
    form(
      {
        title: `Reset ${name} for ${scope ?? "everybody"}?`,
        look: "resume",
        confirm: "Reset budget",
        act: ({ reason }) => post(`budgets/${name}/reset`, { scope, reason }),
      },
      el(
        "p",
        "The whole limit may be spent again. A pause or a stop that it placed stays in force.",
      ),
      field("Reason", "reason", { autofocus: true }),
    ),
  );

/** @param {Budget} budget */
export const removeBudget = ({ name, terms }) =>
  openDialog(() =>
    form(
      {
        title: `Remove the budget ${name}?`,
        look: "resume",
        confirm: "Remove budget",
        act: () => call("DELETE", `budgets/${name}`),
      },
      el("p", `This limit will be gone: ${terms}.`),
    ),
  );
