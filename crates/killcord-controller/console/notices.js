// Outcomes that must be seen wherever the reader has gone meanwhile.

import { redraw } from "./page.js";
import { button, el } from "./ui.js";

/** @import { Child } from "./vendor/preact.js" */

const MOST = 5;

/** @type {Child[]} */
let notices = [];

/** @param {Child[]} words */
export function tell(...words) {
  notices = [...notices, words].slice(-MOST);
  redraw();
}

export function showNotices() {
  const dismiss = (/** @type {Child} */ notice) => {
    notices = notices.filter((other) => other !== notice);
    redraw();
  };
  return notices.map((notice) =>
    el(
      "div.notice",
      { role: "alert" },
      el("p", notice),
      button("small", "Dismiss", () => dismiss(notice)),
    ),
  );
}
