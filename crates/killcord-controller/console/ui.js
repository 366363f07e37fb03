// Small pieces of every view. Users' text only ever becomes a text node or an attribute's value.

import { h, isValidElement } from "./vendor/preact.js";

/** @import { Author, Target } from "./types.js" */
/** @import { Child } from "./vendor/preact.js" */

/**
 * @param {string} shape Such as `span.badge.red`.
 * @param {Child | Record<string, unknown>} [first] The attributes, or else the first child.
 * @param {Child[]} rest
 */
export function el(shape, first, ...rest) {
  const [tag, ...classes] = shape.split(".");
  const named = { class: classes.join(" ") || undefined };
  if (first && typeof first === "object" && !Array.isArray(first) && !isValidElement(first))
    return h(tag, { ...named, ...first }, ...rest);
  return h(tag, named, first, ...rest);
}

/** @param {string} look @param {string} text @param {() => unknown} onClick @param {string} [label] */
export const button = (look, text, onClick, label) =>
  el(`button.${look}`, { type: "button", onClick, "aria-label": label }, text);

/** @param {string} tone @param {string} text */
export const badge = (tone, text) => el(`span.badge.${tone}`, text);

/** @param {Child} title @param {Child[]} children */
export const card = (title, ...children) => el("section.card", el("h2", title), ...children);

/** @param {string} name @param {Record<string, unknown>} [attributes] */
export const input = (name, attributes) =>
  el("input", {
    name,
    autocomplete: "off",
    autocapitalize: "none",
    spellcheck: false,
    ...attributes,
  });

/** @param {Child} label @param {string} name @param {Record<string, unknown>} [attributes] */
export const field = (label, name, attributes) =>
  el("label", el("span", label), input(name, attributes));

/** @param {string} label @param {string} name @param {Record<string, unknown>} [attributes] */
export const tick = (label, name, attributes) =>
  el("label.tick", el("input", { type: "checkbox", name, ...attributes }), label);

/** @param {HTMLFormElement} form @returns {Record<string, string>} */
export const valuesOf = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, `${value}`.trim()]));

/** @param {(values: Record<string, string>, form: HTMLFormElement) => unknown} act */
export const onSubmit = (act) => ({
  onSubmit(/** @type {SubmitEvent} */ event) {
    event.preventDefault();
    const form = /** @type {HTMLFormElement} */ (event.currentTarget);
    act(valuesOf(form), form);
  },
});

/** @param {number} value */
export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 4 });

/** @param {number} value @param {string} noun */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} ms */
export const span = (ms) =>
  ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;

/** @param {string} at */
export const time = (at) => `${at.slice(0, 19).replace("T", " ")} UTC`;

/** @param {number} ms */
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * The root and a scope that is named after it must never read alike.
 * @param {string} scope
 */
export function scopeName(scope) {
  if (scope === "*") return "everything (all scopes)";
  return scope.trim().toLowerCase() === "everything" ? 'the one scope named "everything"' : scope;
}

/** @param {{scope: string, worker?: string}} shown @returns {Target} */
export function targetOf({ scope, worker }) {
  if (worker) return { worker };
  return scope === "*" ? { all: true } : { scope };
}

/** @param {Target} target */
export function targetName({ scope = "*", all, worker }) {
  if (worker) return `the worker ${worker}`;
  return scope === "*" && !all ? '"*"' : scopeName(scope);
}

/** @param {Author} author */
export const authorship = ({ by, person, from, reason }) => [
  person || by.startsWith("(") ? "by " : "by the token ",
  el("bdi", by),
  !!person && ", signed in",
  !!from && [" (claims to be ", el("bdi", from), ")"],
  !!reason && [": ", el("q", el("bdi", reason))],
];

/** @param {Author & {at: string}} record */
export const byline = (record) => el("p.dim", `${time(record.at)}, `, authorship(record));
