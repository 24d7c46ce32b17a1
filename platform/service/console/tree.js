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
/** @typedef {{name: string | null, owner: number, groups: Group[], scopes: Scope[]}} Scope */
/** @typedef {{index: number, responsive: boolean, pinned_ms: number | null}} Carrier */
/** @typedef {{threads: number, carriers: Carrier[], stacks: string[][], groups: Group[]}} Dump */

/** More siblings than this are summed up in a line, so that a huge tree cannot freeze the page. */
const MOST_SIBLINGS = 100;
const LIBRARY = /^<*(&?(mut |dyn )?)(std|core|alloc|corosensei|tracing\w*|selvage_(runtime|scoped|structured|io|http|service|db))::/;

/**
 * @param {Dump} dump
 * @param {string} filter
 */
export function showTree(dump, filter) {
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
    const key = `${path}/${scope.name}`;
    const heading = [el("span.quiet", "scope"), cut("span.scope-name", scope.name ?? ""), el("span.quiet", plural(size(scope), "thread"))];
    return fold(key, true, heading, () => el("div.branch", ...branch(scope.groups, scope.scopes, key, all || has(scope.name))));
  };

  /** @type {(group: Group, path: string, all: boolean) => HTMLElement} */
  const groupRow = (group, path, all) => {
    const key = `${path}/${group.name}@${group.spawned_at}:${group.waits_on}`;
    const pinnedFor = group.state === "running" ? dump.carriers.find(({ index }) => index === group.carrier)?.pinned_ms : null;
    const heading = [
      cut("b", group.name || "unnamed"),
      group.count > 1 ? el("span.count", `×${count(group.count)}`) : el("span.quiet", `#${group.ids[0]}`),
      statePill(group, pinnedFor),
      group.holder !== null && el("span.toned.amber", `held by #${group.holder}`),
      group.waited_ms !== null && el("span.quiet", duration(group.waited_ms)),
      cut("span.site.mono.quiet.push", shortPlace(group.spawned_at), `spawned at ${group.spawned_at}`),
    ];
    const stack = dump.stacks[group.stack ?? -1];
    const row = fold(key, false, heading, () => (stack?.length ? frames(stack) : el("p.frames.quiet", whyNoStack(group, dump))));
    const owned = branch([], group.scopes, key, all || matches(group));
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
  const line = (/** @type {string} */ frame) => {
    const [, name = frame, place = ""] = /^(.*) \((\S+:\d+)\)$/.exec(frame) ?? [];
    const item = el("li", el(LIBRARY.test(name) ? "span.quiet" : "span.own", name), place && el("span.quiet", ` ${shortPlace(place)}`));
    return Object.assign(item, { title: frame });
  };
  return el("ol.frames.mono", ...stack.map(line));
}

/**
 * @param {Group} group
 * @param {number | null | undefined} pinnedFor
 */
function statePill(group, pinnedFor) {
  if (pinnedFor) return el("span.pill.red", `pinning carrier ${group.carrier} for ${duration(pinnedFor)}`);
  if (group.state !== "parked") return el(`span.pill.${group.state === "running" ? "green" : "blue"}`, group.state);
  const contended = /pool|mutex|lock|semaphore/.test(group.waits_on ?? "");
  return el(`span.pill.${contended ? "amber" : "grey"}`, group.waits_on ?? "parked");
}

/**
 * @param {Group} group
 * @param {Dump} dump
 */
function whyNoStack(group, dump) {
  if (group.state === "new") return "No stack: the thread has not started.";
  if (dump.carriers.some((carrier) => !carrier.responsive)) return "No stack: its carrier is pinned and could not take one.";
  return "No stack was taken in this dump.";
}

/** @type {(scope: Scope) => number} */
const size = (scope) =>
  scope.groups.reduce((sum, group) => sum + group.count, 0) +
  [...scope.scopes, ...scope.groups.flatMap((group) => group.scopes)].reduce((sum, inner) => sum + size(inner), 0);
