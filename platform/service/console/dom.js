// @ts-check
// Building blocks. Text reaches the page only as text nodes, never as markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @param {string} spec a tag and its classes, as in `span.pill.red`
 * @param {...Child} children those that are `false` or missing are left out
 * @returns {HTMLElement}
 */
export function el(spec, ...children) {
  const [tag = "div", ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  for (const child of children) {
    if (child) element.append(child);
  }
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...(Node | string)} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Text that is cut to fit, and shown whole on hover.
 * @param {string} spec
 * @param {string} text
 * @param {string} [whole]
 */
export function cut(spec, text, whole = text) {
  return Object.assign(el(`${spec}.cut`, text), { title: whole });
}

/** The panel under a pressed button: replacing it between press and release would lose the click. */
let pressed = /** @type {EventTarget | null} */ (null);
addEventListener("pointerdown", (event) => {
  pressed = event.button === 0 ? event.target : null;
});
for (const name of ["pointerup", "pointercancel"]) {
  addEventListener(name, () => {
    pressed = null;
  });
}

/**
 * Replaces a panel's content and keeps the keyboard's place, unless the reader is selecting or clicking there.
 * @param {string} id
 * @param {HTMLElement[]} rows
 * @param {string} [whenEmpty]
 */
export function fill(id, rows, whenEmpty = "") {
  const panel = byId(id);
  const selection = getSelection();
  if (selection?.type === "Range" && panel.contains(selection.anchorNode)) return;
  if (pressed instanceof Node && panel.contains(pressed)) return;
  const focused = document.activeElement?.getAttribute("data-key");
  panel.replaceChildren(...(rows.length > 0 ? rows : [el("p.empty", whenEmpty)]));
  [...panel.querySelectorAll("summary")].find((summary) => summary.dataset.key === focused)?.focus({ preventScroll: true });
}

/** What the reader has opened or closed, which outlasts each redraw. @type {Map<string, boolean>} */
const chosen = new Map();

/**
 * A row that opens. Its body is built only once it is open.
 * @param {string} key the same for this row in every redraw
 * @param {boolean} openAtFirst
 * @param {Child[]} heading
 * @param {() => HTMLElement} body
 */
export function fold(key, openAtFirst, heading, body) {
  const summary = el("summary.across", ...heading);
  summary.dataset.key = key;
  const details = /** @type {HTMLDetailsElement} */ (el("details", summary));
  details.open = chosen.get(key) ?? openAtFirst;
  if (details.open) details.append(body());
  summary.addEventListener("click", () => {
    chosen.set(key, !details.open);
    if (details.children.length === 1) details.append(body());
  });
  return details;
}

/** @param {number} value */
export function count(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function plural(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number | null | undefined} ms */
export function duration(ms) {
  if (ms === null || ms === undefined) return "–";
  if (ms === 0) return "0 ms";
  if (ms < 1) return `${Math.round(ms * 1000)} µs`;
  if (ms < 1000) return `${count(ms)} ms`;
  if (ms < 120_000) return `${count(ms / 1000)} s`;
  if (ms < 7_200_000) return `${Math.floor(ms / 60_000)} min`;
  return ms < 172_800_000 ? `${count(ms / 3_600_000)} h` : `${count(ms / 86_400_000)} days`;
}

/**
 * The last two parts of a source path.
 * @param {string} place
 */
export function shortPlace(place) {
  return place.split("/").slice(-2).join("/");
}
