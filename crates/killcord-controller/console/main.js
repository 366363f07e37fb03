import { Failure, failure, get, token } from "./api.js";
import { reviewResume, reviewStop } from "./dialogs.js";
import { byId, draw } from "./dom.js";
import { drawInForce, drawLog, drawTotals } from "./lists.js";
import { drawTree, open, toggle } from "./tree.js";
import { Watched } from "./verdict.js";

/** @import { Hit, Verdict } from "./api.js" */

/** What is on the page counts as old once it was asked for this long ago. */
const FRESH_FOR_MS = 3000;

/** @type {Watched | null} */
let watched = null;
/** @type {Verdict[]} */
let inForce = [];
let askedAt = 0;
let hurry = () => {};
let hurried = false;

function refreshSoon() {
  hurried = true;
  hurry();
}

/** @param {string | null} why */
function setStale(why) {
  document.body.classList.toggle("stale", why !== null);
  byId("trouble").hidden = why === null;
  if (why !== null) draw(byId("link"), "✕ Not live");
  draw(byId("trouble"), why && `⚠ ${why}`);
  document.title = why ? "Not live · Killcord" : "Killcord";
}

/** @param {string} [why] */
function signOut(why = "") {
  token.clear();
  delete document.body.dataset.role;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  watch(null);
  setStale(null);
  byId("sign-in").hidden = false;
  draw(byId("sign-in-error"), why);
  byId("token").focus();
}

async function signIn() {
  const { name, role } = (await get("whoami")).token;
  if (role === "worker" || role === "agent")
    return signOut(`A token with the role ${role} may not view the fleet.`);
  document.body.dataset.role = role;
  document.body.classList.add("stale");
  askedAt = Date.now();
  draw(byId("who"), `${name} (${role})`);
  byId("sign-in").hidden = true;
}

/** @param {Watched | null} next */
function watch(next) {
  watched = next;
  byId("verdict").hidden = true;
  refreshSoon();
}

/** Returns the epoch that the page now shows. */
async function refresh() {
  const [began, find, watching] = [Date.now(), byId("find").value.trim(), watched];
  const status = await get("status", { limit: "20" });
  if (status.trouble) throw new Failure(status.trouble.message, 503);
  const [{ branches }, log, verdict, found] = await Promise.all([
    get("fleet", { open: [...open].join(), find }),
    get("log", { limit: "50" }),
    watching &&
      get(`stops/${watching.epoch}`).catch((error) =>
        error.status === 404 ? watch(null) : Promise.reject(error),
      ),
    find && status.stops_cursor && get("status", { about: find, limit: "20" }).catch(() => null),
  ]);
  if (!token.get()) return status.epoch;
  const opened = open.size;
  drawTree(branches);
  if (open.size !== opened) refreshSoon();
  inForce = (found || status).stops;
  drawInForce(inForce, (found || status).stops_total);
  drawLog(log.records);
  drawTotals([
    ["Workers", status.workers_total],
    [find ? "Lapsed, of those found" : "Lapsed", branches[0].silent],
    ["In force", status.stops_total],
  ]);
  if (verdict && watching === watched) {
    const isNew = byId("verdict").hidden;
    watched?.draw(verdict);
    if (isNew) byId("verdict").focus();
  }
  askedAt = began;
  setStale(null);
  draw(byId("link"), `● Live at epoch ${status.epoch}`);
  return status.epoch;
}

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function keepCurrent() {
  for (;;) {
    const prodded = new Promise((resolve) => {
      hurry = () => resolve(null);
    });
    hurried = false;
    try {
      if (token.get() && !document.body.dataset.role) await signIn();
      if (!token.get()) {
        await prodded;
        continue;
      }
      const epoch = await refresh();
      if (!hurried) await Promise.race([sleep(150), prodded]);
      // A request that is left open fails the moment that the controller dies.
      if (!hurried && !watched?.isRising)
        await Promise.race([get("log", { after: epoch, limit: "1", wait: "800ms" }), prodded]);
    } catch (error) {
      const { status, message } = failure(error);
      if (status === 401) signOut(`Not signed in: ${message}.`);
      else if (token.get())
        setStale(
          status === 503
            ? `The controller is giving no leases: ${message}`
            : `Lost the controller: ${message}. Nothing is shown until it is back.`,
        );
      await Promise.race([sleep(500), prodded]);
    }
  }
}

/** Covers a network that has gone silent, and a tab that was asleep. */
function checkFreshness() {
  const isShown = document.body.dataset.role && byId("trouble").hidden;
  if (isShown && Date.now() - askedAt > FRESH_FOR_MS)
    setStale("Lost the controller: it has gone silent. Nothing is shown until it is back.");
}

/** @param {Verdict} verdict @param {Hit[]} previewed */
function committed(verdict, previewed) {
  watch(new Watched(verdict.epoch, previewed));
  watched?.draw(verdict);
  byId("verdict").focus();
}

/** @type {Record<string, (subject: string, pressed: HTMLElement) => void>} */
const DEEDS = {
  toggle(scope, pressed) {
    toggle(scope);
    pressed.ariaExpanded = String(open.has(scope));
    refreshSoon();
  },
  stop: (scope) => reviewStop(scope === "*" ? null : scope, committed),
  resume(epoch) {
    const stop = inForce.find((other) => other.epoch === Number(epoch));
    if (stop) reviewResume(stop, refreshSoon);
  },
  show: (epoch) => watch(new Watched(Number(epoch))),
  hide: () => watch(null),
};

document.addEventListener("click", ({ target }) => {
  if (target instanceof HTMLElement && target.dataset.do)
    DEEDS[target.dataset.do](target.dataset.on ?? "", target);
});
byId("choose").onsubmit = (event) => {
  event.preventDefault();
  reviewStop(byId("scope").value.trim(), committed);
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[!-~]+$/.test(typed)) return signOut("A token is one word of ASCII characters.");
  token.set(typed);
  refreshSoon();
};
byId("sign-out").onclick = () => signOut();
byId("find").oninput = refreshSoon;
document.addEventListener("visibilitychange", checkFreshness);
setInterval(checkFreshness, 200);

const given = new URLSearchParams(location.hash.slice(1)).get("token");
if (given) {
  token.set(given);
  history.replaceState(null, "", location.pathname);
}
if (!token.get()) signOut();
keepCurrent();
