// The one dialog that may be open, which takes no answer until there has been time to read it.

import { failure } from "./api.js";
import { reloadAll } from "./live.js";
import { tell } from "./notices.js";
import { redraw } from "./page.js";
import { button, el, onSubmit, valuesOf } from "./ui.js";

/** @import { Child } from "./vendor/preact.js" */

/** Longer than the gap in a double tap. A tap within it starts it again. */
const READING_MS = 800;

/**
 * @typedef {object} Opened
 * @property {() => Child} show
 * @property {number} key
 * @property {number} readableAt
 * @property {Record<string, string>} values What its form holds.
 * @property {boolean} isSending
 * @property {string} problem
 */

/** @type {Opened | null} */
let opened = null;
let openings = 0;

/** @param {Opened} dialog */
function wait(dialog) {
  dialog.readableAt = performance.now() + READING_MS;
  setTimeout(redraw, READING_MS + 10);
}

/** @param {() => Child} show It returns a `form`. */
export function openDialog(show) {
  opened = { show, key: ++openings, readableAt: 0, values: {}, isSending: false, problem: "" };
  wait(opened);
  redraw();
}

export function closeDialog() {
  opened = null;
  redraw();
}

export const isDialogOpen = () => opened !== null;
export const entered = () => opened?.values ?? {};
const isWaiting = () => performance.now() < (opened?.readableAt ?? 0);

/** @param {HTMLDialogElement | null} element */
function showModally(element) {
  // It is not in the document until the drawing is over.
  queueMicrotask(() => element?.isConnected && !element.open && element.showModal());
}

export const showDialog = () =>
  opened &&
  el(
    "dialog",
    {
      key: opened.key,
      ref: showModally,
      "aria-labelledby": "dialog-title",
      onClose: closeDialog,
      onPointerDown: () => opened && isWaiting() && wait(opened),
      // The Enter that opened it may still be held down.
      onKeyDown: (/** @type {KeyboardEvent} */ event) =>
        event.repeat && event.key === "Enter" && event.preventDefault(),
    },
    opened.show(),
  );

/**
 * @param {object} parts
 * @param {string} parts.title
 * @param {string} parts.look A class for the form and its main button.
 * @param {string} parts.confirm That button's text.
 * @param {boolean} [parts.isReady]
 * @param {(values: Record<string, string>) => Promise<unknown> | void} parts.act
 * @param {Child[]} children
 */
export function form({ title, look, confirm, isReady = true, act }, ...children) {
  const dialog = opened;
  if (!dialog) return null;
  const disabled = !isReady || isWaiting() || dialog.isSending;

  const submit = async (/** @type {Record<string, string>} */ values) => {
    if (disabled || dialog.isSending) return;
    Object.assign(dialog, { isSending: true, problem: "" });
    redraw();
    try {
      await act(values);
      if (opened === dialog) opened = null;
    } catch (error) {
      const { isRefusal, message } = failure(error);
      dialog.problem = `${isRefusal ? "It was refused" : "Its outcome is not known"}: ${message}.`;
      if (opened !== dialog) tell(`${title} ${dialog.problem}`);
    }
    dialog.isSending = false;
    reloadAll();
    redraw();
  };
  const onInput = (/** @type {{currentTarget: HTMLFormElement}} */ { currentTarget }) => {
    dialog.values = valuesOf(currentTarget);
    redraw();
  };
  return el(
    `form.${look}${isWaiting() ? ".waiting" : ""}`,
    { ...onSubmit(submit), onInput },
    el("div.body", el("h2", { id: "dialog-title" }, title), ...children),
    !!dialog.problem && el("p.error", { role: "alert" }, dialog.problem),
    el(
      "div.choices",
      button("quiet", dialog.isSending ? "Close" : "Cancel", closeDialog),
      el(`button.main.${look}`, { type: "submit", disabled }, confirm),
    ),
  );
}
