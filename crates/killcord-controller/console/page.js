// Where the page is. All that a view shows follows from its address, so that can be shared.

import { encode } from "./api.js";
import { el, input } from "./ui.js";

/** @import { Query } from "./api.js" */
/** @import { Child } from "./vendor/preact.js" */

let draw = () => {};
/** @param {() => void} how */
export function drawWith(how) {
  draw = how;
  addEventListener("hashchange", how);
  how();
}
/** Call it after changing anything that is shown. */
export const redraw = () => draw();

/** `#/stops/12?find=a` has the view `stops`, the item `12` and a query. */
export function here() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const [, view, item] = path.split("/");
  /** @type {Record<string, string | undefined>} */
  const asked = Object.fromEntries(new URLSearchParams(query.join("?")));
  return { view: view || "activity", item, asked };
}

/** @param {string} path @param {Query} [query] */
export const address = (path, query = {}) => [`#/${path}`, encode(query)].filter(Boolean).join("?");

/** @param {string} to */
export function go(to) {
  location.hash = to;
  redraw();
}

/** @param {string} to @param {Child[]} children */
export const link = (to, ...children) => el("a", { href: to }, ...children);

/** @param {string} label @param {string} placeholder */
export function searchBox(label, placeholder) {
  const { view, asked } = here();
  const onInput = (/** @type {{currentTarget: HTMLInputElement}} */ { currentTarget }) => {
    const query = { find: currentTarget.value || null, mode: asked.mode };
    history.replaceState(null, "", address(view, query));
    redraw();
  };
  const value = asked.find ?? "";
  return input("find", { type: "search", "aria-label": label, placeholder, value, onInput });
}

/** @param {number | null | undefined} cursor Where the next page begins, if there is one. */
export function pager(cursor) {
  const { view, asked } = here();
  return el(
    "p.pager",
    !!asked.before && link(address(view, { ...asked, before: null }), "← Newest"),
    !!cursor && link(address(view, { ...asked, before: cursor }), "Older →"),
  );
}
