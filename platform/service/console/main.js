// @ts-check
// Polls the admin port and hands each answer to the panels.

import { byId, count, duration, plural } from "./dom.js";
import { showPanels } from "./panels.js";
import { Plot } from "./plot.js";
import { showTree } from "./tree.js";

/** @type {Record<string, string>} */
const TONES = { ready: "green", starting: "blue", draining: "amber" };

const rate = new Plot(
  "rate",
  [
    { label: "served", tone: "blue", value: (sample) => sample.requests },
    { label: "5xx", tone: "red", value: (sample) => sample.errors, hideZero: true },
    { label: "shed or limited", tone: "amber", value: (sample) => sample.rejected, hideZero: true },
  ],
  count,
);
const latency = new Plot(
  "latency",
  [
    { label: "p99", tone: "violet", value: (sample) => sample.p99 },
    { label: "p50", tone: "teal", value: (sample) => sample.p50 },
  ],
  duration,
);
const filter = /** @type {HTMLInputElement} */ (byId("filter"));
let paused = false;
/** @type {import("./tree.js").Dump | undefined} */
let dump;
/** @type {import("./panels.js").Carrier[]} */
let carriers = [];

byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").setAttribute("aria-pressed", String(paused));
  byId("pause").textContent = paused ? "Resume" : "Pause";
});
filter.addEventListener("input", () => dump && showTree(dump, carriers, filter.value));

poll("console/status", 1000, showStatus, (error) => {
  showState("unreachable", `The admin port does not answer (${error}). These are its last figures; trying again.`);
});
poll(
  "threads",
  2000,
  (/** @type {import("./tree.js").Dump} */ fresh) => {
    dump = fresh;
    showTree(fresh, carriers, filter.value);
  },
  () => {
    byId("tree-note").textContent = "out of date";
  },
);

/** @param {import("./panels.js").Status} status */
function showStatus(status) {
  const { liveness, readiness } = status;
  const stuck = liveness.status === "stuck" || readiness.status === "stuck";
  const alert =
    liveness.status === "stuck"
      ? "A carrier is pinned, so its requests are not being served. The thread that pins it is marked below."
      : "Every place in flight is taken by a handler that is past its deadline, so new requests are shed.";
  carriers = status.carriers;
  byId("name").textContent = status.name;
  byId("facts").textContent = `up ${duration(status.uptime_ms)} · ${plural(status.carriers.length, "carrier")} · ${status.driver}`;
  showState(stuck ? "stuck" : readiness.status, stuck ? alert : "");
  rate.show(status.samples);
  latency.show(status.samples);
  showPanels(status);
}

/**
 * @param {string} state
 * @param {string} alert
 */
function showState(state, alert) {
  document.title = `${byId("name").textContent}: ${state}`;
  document.body.classList.toggle("stale", state === "unreachable");
  byId("status").className = `pill ${TONES[state] ?? "red"}`;
  byId("alert").hidden = alert === "";
  // A screen reader speaks these two on every change of their text.
  if (byId("status").textContent !== state) byId("status").textContent = state;
  if (byId("alert").textContent !== alert) byId("alert").textContent = alert;
}

/**
 * Asks nothing while paused or out of sight, and asks less often for an answer that is slow to make.
 * @template T
 * @param {string} path
 * @param {number} interval
 * @param {(answer: T) => void} show
 * @param {(error: string) => void} fail
 */
async function poll(path, interval, show, fail) {
  for (;;) {
    const began = performance.now();
    let wait = 250;
    if (!paused && !document.hidden) {
      const answer = await read(path).catch((error) => fail(error.message));
      if (answer && !paused) show(answer);
      wait = answer ? Math.min(30_000, Math.max(interval, 5 * (performance.now() - began))) : interval;
    }
    await new Promise((resolve) => setTimeout(resolve, wait));
  }
}

/** @param {string} path */
async function read(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(20_000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}
