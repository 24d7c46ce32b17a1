// @ts-check
// The live scope tree, drawn from `/threads`.

import { byId, count, cut, duration, el, fill, fold, plural, shortPlace } from "./dom.js";

/**
 * @typedef {object} Group threads that are alike, and the scopes that they own
 * @property {number} count
 * @property {number[]} ids
 * @property {string | null} name
 * @property {string} state
 * @property {number | null} carrier
 * @property {string | null} waits_on
 * @property {number | null} holder
 * @property {number | null} waited_ms
 * @property {string} spawned_at
 * @property {number | null} stack
 * @property {Scope[]} scopes
 */
/** @typedef {{name: string, owner: number, groups: Group[], scopes: Scope[]}} Scope */
/** @typedef {{responsive: boolean}} Carrier */
/** @typedef {{threads: number, carriers: Carrier[], stacks: string[][], groups: Group[]}} Dump */

/** More siblings than this are summed up in a line, so that a huge tree cannot freeze the page. */
const MOST_SIBLINGS = 100;
const LIBRARY = /^<*(&?(mut |dyn )?)(std|core|alloc|corosensei|tracing\w*|selvage_(runtime|scoped|structured|io|http|service|db))::/;

/**
 * @param {Dump} dump
 * @param {import("./panels.js").Carrier[]} carriers from the latest status, which says who pins each
 * @param {string} filter
 */
export function showTree(dump, carriers, filter) {
  const needle = filter.trim().toLowerCase();
  const has = (/** @type {string | null} */ text) => (text ?? "").toLowerCase().includes(needle);
  const stackMatches = dump.stacks.map((frames) => frames.some(has));

  /** @type {(group: Group) => boolean} */
  const matches = (group) =>
    [group.name, group.state, group.waits_on, group.spawned_at, ...group.ids.map((id) => `#${id}`)].some(has) ||
    stackMatches[group.stack ?? -1] === true;
  /** @type {(group: Group) => boolean} */
  const leadsToMatch = (group) => matches(group) || group.scopes.some(holdsMatch);
  /** @type {(scope: Scope) => boolean} */
  const holdsMatch = (scope) => has(scope.name) || scope.groups.some(leadsToMatch) || scope.scopes.some(holdsMatch);

  /** @type {(groups: Group[], scopes: Scope[], path: string, all: boolean) => HTMLElement[]} */
  const branch = (groups, scopes, path, all) => {
    const rows = [
      ...groups.filter((group) => all || leadsToMatch(group)).map((group) => () => groupRow(group, path, all)),
      ...scopes.filter((scope) => all || holdsMatch(scope)).map((scope) => () => scopeRow(scope, path, all)),
    ];
    const shown = rows.slice(0, MOST_SIBLINGS).map((row) => row());
    const hidden = rows.length - shown.length;
    return hidden > 0 ? [...shown, el("p.empty", `and ${count(hidden)} more; filter to find them`)] : shown;
  };

  /** @type {(scope: Scope, path: string, all: boolean) => HTMLElement} */
  const scopeRow = (scope, path, all) => {
    const { name, innermost } = nest(scope);
    const key = `${path}/${name}`;
    const heading = [el("span.quiet", "scope"), cut("span.scope-name", name), el("span.quiet", plural(size(scope), "thread"))];
    return fold(key, true, heading, () => el("div.branch", ...branch(innermost.groups, innermost.scopes, key, all || has(name))));
  };

  /** @type {(group: Group, path: string, all: boolean) => HTMLElement} */
  const groupRow = (group, path, all) => {
    const key = `${path}/${group.name}@${group.spawned_at}:${group.waits_on}`;
    const forked = group.scopes.filter((scope) => size(scope) > 0);
    // A scope with no threads in it, such as a request's, only says where its owner is.
    const within = group.scopes.filter((scope) => size(scope) === 0).map((scope) => cut("span.scope-name", nest(scope).name));
    const heading = [
      cut("b", group.name || "unnamed"),
      group.count > 1 ? el("span.count", `×${count(group.count)}`) : el("span.quiet", `#${group.ids[0]}`),
      ...within,
      pinningPill(group, carriers),
      statePill(group),
      group.holder !== null && el("span.toned.amber", `held by #${group.holder}`),
      group.state !== "running" && group.waited_ms !== null && el("span.quiet", duration(group.waited_ms)),
      cut("span.site.mono.quiet.push", shortPlace(group.spawned_at), `spawned at ${group.spawned_at}`),
    ];
    const stack = dump.stacks[group.stack ?? -1];
    const row = fold(key, false, heading, () => (stack?.length ? frames(stack) : el("p.frames.quiet", whyNoStack(group, dump))));
    const owned = branch([], forked, key, all || matches(group));
    return el("div.group", row, owned.length > 0 && el("div.branch", ...owned));
  };

  const stuck = dump.carriers.filter((carrier) => !carrier.responsive).length;
  byId("tree-note").textContent = plural(dump.threads, "thread") + (stuck ? `; ${plural(stuck, "carrier")} did not answer` : "");
  fill("tree", branch(dump.groups, [], "", needle === ""), needle ? "No thread matches the filter." : "No threads.");
}

/**
 * A stack, innermost call first, with the application's own frames in bold.
 * @param {string[]} stack
 */
export function frames(stack) {
  const calls = stack.map((frame) => {
    const [, name = frame, file = "", line = ""] = /^(.*) \((\S+):(\d+)\)$/.exec(frame) ?? [];
    return { frame, name, file, line };
  });
  // An inlined function has no path in its name, so it goes by its file.
  const isOwn = (/** @type {string} */ name) => /^<*\w+::/.test(name) && !LIBRARY.test(name);
  const ownFiles = new Set(calls.filter(({ name, file }) => file && isOwn(name)).map(({ file }) => file));
  const items = calls.map(({ frame, name, file, line }) => {
    const place = file && el("span.quiet", ` ${shortPlace(file)}:${line}`);
    return Object.assign(el("li", el(isOwn(name) || ownFiles.has(file) ? "span.own" : "span.quiet", name), place), { title: frame });
  });
  return el("ol.frames.mono", ...items);
}

/**
 * @param {Group} group
 * @param {import("./panels.js").Carrier[]} carriers
 */
function pinningPill(group, carriers) {
  // A large group lists only its first ids.
  const isMember = (/** @type {{thread: number, spawned_at: string}} */ { thread, spawned_at }) =>
    group.ids.includes(thread) || (group.count > group.ids.length && spawned_at === group.spawned_at);
  const pinned = carriers.flatMap(({ pinned_by }, index) => (pinned_by && isMember(pinned_by) ? [index] : []));
  const where = pinned.length === 1 ? `carrier ${pinned[0]}` : plural(pinned.length, "carrier");
  return group.state === "running" && pinned.length > 0 && el("span.pill.red", `pinning ${where}`);
}

/** @param {Group} group */
function statePill(group) {
  if (group.state === "running" && group.waited_ms !== null) {
    return el("span.pill.amber", `${group.waits_on ? `in ${group.waits_on}` : "computing"} for ${duration(group.waited_ms)}`);
  }
  if (group.state !== "parked") return el(`span.pill.${group.state === "running" ? "green" : "blue"}`, group.state);
  const contended = /connection|mutex|futex|lock|semaphore/.test(group.waits_on ?? "");
  return el(`span.pill.${contended ? "amber" : "grey"}`, group.waits_on ?? "parked");
}

/**
 * @param {Group} group
 * @param {Dump} dump
 */
function whyNoStack(group, dump) {
  if (group.state === "new") return "No stack: the thread has not started.";
  if (group.state === "running") return "No stack: taking one interrupts the thread. Set runtime.pinning_report to full for that.";
  if (dump.carriers.some((carrier) => !carrier.responsive)) return "No stack: its carrier is pinned and could not take one.";
  return "No stack was taken in this dump.";
}

/**
 * Scopes that hold nothing but the next one read as one.
 * @param {Scope} scope
 * @returns {{name: string, innermost: Scope}}
 */
function nest(scope) {
  const [only] = scope.scopes;
  if (!only || scope.scopes.length > 1 || scope.groups.length > 0) return { name: scope.name, innermost: scope };
  const { name, innermost } = nest(only);
  return { name: `${scope.name} › ${name}`, innermost };
}

/** @type {(scope: Scope) => number} */
const size = (scope) =>
  scope.groups.reduce((sum, group) => sum + group.count, 0) +
  [...scope.scopes, ...scope.groups.flatMap((group) => group.scopes)].reduce((sum, inner) => sum + size(inner), 0);
