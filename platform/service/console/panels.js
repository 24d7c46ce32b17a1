// @ts-check
// Every panel that is drawn from `/console/status`, except the plots.

import { byId, count, cut, duration, el, fill, fold, plural, shortPlace, svg } from "./dom.js";
import { frames } from "./tree.js";

/** @typedef {{requests: number, errors: number, p50: number | null, p99: number | null}} Traffic */
/** @typedef {Traffic & {at: number, rejected: number, load: number[]}} Sample */
/** @typedef {Traffic & {method: string, route: string, total: number}} Route */
/**
 * @typedef {object} Carrier
 * @property {number} threads
 * @property {number} queued
 * @property {number | null} pinned_ms
 * @property {{thread: number, spawned_at: string} | null} pinned_by
 */
/** @typedef {{name: string} & Record<"limit" | "in_use" | "idle" | "waiting" | "acquired" | "timeouts" | "rejected" | "wait_ms", number>} Pool */
/** @typedef {{name: string, state: string, failures: number, last_error: string | null}} Worker */
/**
 * @typedef {object} Pinning
 * @property {number} at
 * @property {number} thread
 * @property {string} name
 * @property {string} scope_path
 * @property {string} spawned_at
 * @property {number} carrier
 * @property {boolean} handed_off
 * @property {number} duration_ms
 * @property {string | null} syscall
 * @property {string[]} stack
 */
/**
 * @typedef {object} Status
 * @property {string} name
 * @property {number} now
 * @property {number} uptime_ms
 * @property {string} driver
 * @property {{status: string}} liveness
 * @property {{status: string, checks: Record<string, {ok: boolean, error?: string}>}} readiness
 * @property {number} threads
 * @property {number} connections
 * @property {number} in_flight
 * @property {number | null} resident_bytes
 * @property {Carrier[]} carriers
 * @property {Pool[]} pools
 * @property {Worker[]} workers
 * @property {number} spare_threads
 * @property {number} hand_offs
 * @property {number} pinned
 * @property {Pinning[]} pinning
 * @property {Sample[]} samples
 * @property {Route[]} routes
 */

/** @param {Status} status */
export function showPanels(status) {
  fill("figures", figures(status));
  fill("routes", status.routes.length > 0 ? [routes(status.routes)] : [], "No requests yet.");
  fill("carriers", status.carriers.map((each, index) => carrier(each, index, status.samples)));
  byId("spares").textContent = `${plural(status.spare_threads, "spare OS thread")}, ${plural(status.hand_offs, "hand-off")} since start`;
  fill("pools", status.pools.map(pool), "The service has registered no pool.");
  fill("health", health(status), "The service has no workers or checks.");
  const newestFirst = [...status.pinning].sort((a, b) => b.at - a.at);
  fill("pinning", newestFirst.map((pin) => pinning(pin, status.now)), "No thread has blocked or computed for long.");
  byId("pinning-note").textContent = status.pinned > 0 ? `${count(status.pinned)} since start` : "";
}

/** @param {Status} status */
function figures(status) {
  const last = status.samples.at(-1);
  const failing = last?.requests ? (100 * last.errors) / last.requests : 0;
  /** @type {(label: string, value: string, spec?: string) => HTMLElement} */
  const figure = (label, value, spec = "dd") => el("div", el("dt", label), el(spec, value));
  return [
    figure("Requests per second", count(last?.requests ?? 0)),
    figure("Server errors", `${count(failing)}%`, failing > 0 ? "dd.red" : "dd"),
    figure("Median latency", duration(last?.p50)),
    figure("99th percentile", duration(last?.p99)),
    figure("In flight", count(status.in_flight)),
    figure("Connections", count(status.connections)),
    figure("Threads", count(status.threads)),
    figure("Memory", status.resident_bytes === null ? "–" : `${count(status.resident_bytes / 2 ** 20)} MiB`),
  ];
}

/** @param {Route[]} all */
function routes(all) {
  const row = (/** @type {Route} */ route) =>
    el(
      "tr",
      el("td.mono", el("span.method", route.method), route.route),
      el("td", count(route.requests)),
      el(route.errors > 0 ? "td.red" : "td.grey", count(route.errors)),
      el("td", duration(route.p50)),
      el("td", duration(route.p99)),
      el("td.grey", count(route.total)),
    );
  const headings = ["Route", "Requests/s", "5xx/s", "p50", "p99", "Since start"].map((text) => el("th", text));
  return el("table", el("thead", el("tr", ...headings)), el("tbody", ...all.map(row)));
}

/**
 * @param {Carrier} carrier
 * @param {number} index
 * @param {Sample[]} samples
 */
function carrier({ threads, queued, pinned_ms }, index, samples) {
  const loads = samples.slice(-60).map((sample) => sample.load[index] ?? 0);
  const bars = loads.map((load, at) => {
    const height = Math.max(load, 0.03);
    return svg("rect", { x: 60 - loads.length + at + 0.1, y: 1 - height, width: 0.8, height });
  });
  return el(
    `div.row.${pinned_ms === null ? "blue" : "red"}`,
    el(
      "div.across",
      el("b", `Carrier ${index}`),
      cut("span.quiet", `${plural(threads, "thread")}, ${count(queued)} queued`),
      pinned_ms === null ? el("b.push", `${Math.round(100 * (loads.at(-1) ?? 0))}%`) : el("span.pill.push", `pinned ${duration(pinned_ms)}`),
    ),
    svg("svg", { class: "load", viewBox: "0 0 60 1", preserveAspectRatio: "none", "aria-hidden": "true" }, ...bars),
  );
}

/** @param {Pool} pool */
function pool({ name, limit, in_use, idle, waiting, acquired, timeouts, rejected, wait_ms }) {
  const slots = Math.min(limit, 40);
  const kind = (/** @type {number} */ item) => (item < in_use ? "span.busy" : item < in_use + idle ? "span.idle" : "span");
  const refused = timeouts + rejected;
  return el(
    `div.row.${waiting > 0 ? "amber" : "blue"}`,
    el(
      "div.across",
      cut("b", name),
      el("span.quiet", `${count(in_use)} of ${count(limit)} in use, ${count(idle)} idle`),
      el(waiting > 0 ? "span.pill.push" : "span.quiet.push", `${count(waiting)} waiting`),
    ),
    el("div.slots", ...Array.from({ length: slots }, (_, slot) => el(kind((slot * limit) / slots)))),
    el(
      "div.across.quiet",
      cut("span", `${plural(acquired, "loan")}, mean wait ${duration(acquired > 0 ? wait_ms / acquired : null)}`),
      refused > 0 && el("span.toned.red.push", `${count(refused)} turned away`),
    ),
  );
}

/** @param {Status} status */
function health({ workers, readiness }) {
  /** @type {(kind: string, name: string, note: string, pill: HTMLElement, error?: string | null) => HTMLElement} */
  const row = (kind, name, note, pill, error) =>
    el("div.row", el("div.across", cut("b", name), el("span.quiet", kind + note), pill), error && el("p.mono.quiet.wrap", error));
  return [
    ...workers.map(({ name, state, failures, last_error }) => {
      const tone = { running: "green", restarting: "amber" }[state] ?? "grey";
      const note = failures > 0 ? `, ${plural(failures, "failure")}` : "";
      return row("worker", name, note, el(`span.pill.push.${tone}`, state), last_error);
    }),
    ...Object.entries(readiness.checks).map(([name, { ok, error }]) =>
      row("check", name, "", el(`span.pill.push.${ok ? "green" : "red"}`, ok ? "passing" : "failing"), error),
    ),
  ];
}

/**
 * @param {Pinning} pin
 * @param {number} now
 */
function pinning(pin, now) {
  const effect = pin.handed_off ? "handed off" : `pinned carrier ${pin.carrier}`;
  return el(
    "div.row",
    el(
      "div.across",
      el(`span.pill.${pin.handed_off ? "amber" : "red"}`, duration(pin.duration_ms)),
      cut("b", pin.name || `#${pin.thread}`),
      cut("span.quiet", pin.syscall ? `in ${pin.syscall}` : "computing"),
      el("span.quiet.push", `${duration(Math.max(1000, Math.round((now - pin.at) / 1000) * 1000))} ago`),
    ),
    cut("p.quiet", [effect, shortPlace(pin.spawned_at), pin.scope_path].filter(Boolean).join(" · ")),
    pin.stack.length > 0 && fold(`pin ${pin.thread} ${pin.at}`, false, ["stack"], () => frames(pin.stack)),
  );
}
