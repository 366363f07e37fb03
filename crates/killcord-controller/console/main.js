// The frame around the views: who is signed in, whether the page is live, and the way to a stop.

import { getStatus } from "./api.js";
import { closeDialog, showDialog } from "./dialog.js";
import { reviewStop } from "./dialogs/stop.js";
import { polled, reloadAll } from "./live.js";
import { showNotices } from "./notices.js";
import { settleFrom, showOutbox } from "./outbox.js";
import { address, drawWith, here, link, redraw } from "./page.js";
import { limit, may, session, signOut, startSession } from "./session.js";
import { badge, button, count, el, input, number, onSubmit, time } from "./ui.js";
import { render } from "./vendor/preact.js";
import { activityView } from "./views/activity.js";
import { budgetsView } from "./views/budgets.js";
import { fleetView } from "./views/fleet.js";
import { drillsView, logView } from "./views/log.js";
import { signInView } from "./views/sign-in.js";
import { stopsView } from "./views/stops.js";
import { verdictView } from "./views/verdict.js";

/** @import { Feed } from "./live.js" */
/** @import { Me, Status } from "./types.js" */
/** @import { Child } from "./vendor/preact.js" */

/** @type {Map<string, {name: string, show: () => Child}>} */
const VIEWS = new Map([
  ["activity", { name: "Activity", show: activityView }],
  ["stops", { name: "In force", show: stopsView }],
  ["fleet", { name: "Fleet", show: fleetView }],
  ["budgets", { name: "Budgets", show: budgetsView }],
  ["drills", { name: "Drills", show: drillsView }],
  ["log", { name: "Log", show: logView }],
]);

const brand = () =>
  el("h1", el("img", { src: "console/icon.svg", alt: "", width: 26, height: 26 }), "Killcord");

/** @param {Me} me @param {Feed<Status>} feed */
function header({ token }, { data, error }) {
  const liveness = data ? `● Live at epoch ${data.epoch}` : "Asking…";
  return el(
    "header",
    brand(),
    el("p.dim.grows", { id: "link" }, error ? "✕ Not live" : liveness),
    el(
      "p.dim",
      { id: "who", title: token.expires_at && `Until ${time(token.expires_at)}` },
      `${token.person ?? token.name} (${token.roles ?? token.role}) `,
      !token.roles && limit().length > 0 && badge("amber", `limited to ${limit().join(", ")}`),
    ),
    button("small.quiet", "Sign out", signOut),
  );
}

/** @param {Feed<Status>} feed */
function trouble({ error }) {
  if (!error) return null;
  const what = error.status === 503 ? "The controller is giving no leases" : "Lost the controller";
  const advice = may("stop") ? " You can still try a stop." : "";
  return el("p.trouble", { id: "trouble", role: "alert" }, `⚠ ${what}: ${error.message}.${advice}`);
}

const stopBar = () =>
  may("stop") &&
  el(
    "form.stop-bar",
    onSubmit(({ scope }) => reviewStop("stop", { scope })),
    input("scope", {
      id: "scope",
      required: true,
      "aria-label": "Scope or worker to stop",
      placeholder: "Scope or worker",
    }),
    el("button.main.stop", { type: "submit" }, "Review stop…"),
  );

/** @param {Status} status */
const totals = ({ workers_total, stops_total, silent, observers, failing_open }) => [
  link(address("fleet"), count(workers_total, "worker")),
  link(address("stops"), badge(stops_total ? "red" : "grey", `${number(stops_total)} in force`)),
  !!silent && link(address("fleet"), badge("amber", `${number(silent)} silent`)),
  !!failing_open &&
    link(
      address("fleet", { mode: "fail-open" }),
      badge("amber", `${number(failing_open)} fail-open`),
    ),
  !!observers &&
    link(address("fleet", { mode: "observe" }), badge("amber", count(observers, "observer"))),
];

function view() {
  const { view, item } = here();
  if (view === "stops" && item) return verdictView(item);
  return VIEWS.get(view)?.show() ?? el("p.error", "The console has no view at this address.");
}

/** @param {AbortSignal} cancelled */
async function load(cancelled) {
  const status = await getStatus({ limit: 20 }, cancelled);
  settleFrom(status.stops);
  return status;
}

/** @param {Me} me @param {Feed<Status>} feed */
function signedIn(me, feed) {
  document.title = feed.error ? "Not live · Killcord" : "Killcord";
  const tabs = [...VIEWS].map(([path, { name }]) =>
    el("a", { href: address(path), "aria-current": path === here().view }, name),
  );
  return [
    header(me, feed),
    el("div.alerts", trouble(feed), showOutbox(), showNotices()),
    el(
      "main",
      el(
        "div.heading",
        stopBar(),
        el(
          feed.error ? "p.heading.old" : "p.heading",
          { id: "totals" },
          feed.data && totals(feed.data),
        ),
      ),
      feed.data?.warnings?.map((warning) => el("p.warning", warning)),
      el("nav.tabs", { "aria-label": "Views" }, tabs),
      el("div.feed", { key: here().view }, view()),
    ),
    showDialog(),
  ];
}

function page() {
  const { me } = session;
  if (me) return polled(`status ${me.token.name}`, { load }, (feed) => signedIn(me, feed));
  return [el("header", brand()), el("div.alerts", showOutbox()), signInView()];
}

addEventListener("hashchange", closeDialog);
startSession();
drawWith(() => render(page(), /** @type {Element} */ (document.getElementById("console"))));
// What is shown grows old even when nothing happens.
setInterval(redraw, 500);
document.addEventListener("visibilitychange", () => {
  redraw();
  reloadAll();
});
