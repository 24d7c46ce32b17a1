// @ts-check
// Time plots, whose legends read out the values under the pointer.

import { byId, el, svg } from "./dom.js";

/** @typedef {import("./panels.js").Sample} Sample */
/** @typedef {{label: string, tone: string, value: (sample: Sample) => number | null, hideZero?: boolean}} Series */

const MARGIN = { left: 52, top: 8, bottom: 20 };

export class Plot {
  /** @type {Sample[]} */
  #samples = [];
  /** @type {number | null} */
  #pointer = null;
  #box;
  #legend;
  #series;
  #format;

  /**
   * @param {string} id
   * @param {Series[]} series
   * @param {(value: number) => string} format
   */
  constructor(id, series, format) {
    this.#box = byId(id);
    this.#legend = byId(`${id}-legend`);
    this.#series = series;
    this.#format = format;
    this.#box.addEventListener("pointermove", (event) => this.#point(event.clientX - this.#box.getBoundingClientRect().left));
    this.#box.addEventListener("pointerleave", () => this.#point(null));
    new ResizeObserver(() => this.#draw()).observe(this.#box);
  }

  /** @param {Sample[]} samples */
  show(samples) {
    this.#samples = samples;
    this.#draw();
  }

  /** @param {number | null} x */
  #point(x) {
    this.#pointer = x;
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#box;
    const end = this.#samples.at(-1)?.at ?? Date.now();
    const age = end - (this.#samples[0]?.at ?? end);
    const span = [60_000, 120_000].find((span) => age <= span) ?? 300_000;
    const samples = this.#samples.filter((sample) => sample.at >= end - span);
    const peak = Math.max(0, ...this.#series.flatMap(({ value }) => samples.map((sample) => value(sample) ?? 0))) || 3;
    const step = roundUp(peak / 4);
    const steps = Math.ceil(peak / step);
    const floor = height - MARGIN.bottom;
    const x = (/** @type {number} */ at) => width - ((end - at) / span) * (width - MARGIN.left);
    const y = (/** @type {number} */ value) => floor - (value / (step * steps)) * (floor - MARGIN.top);

    const label = this.#series.map((series) => series.label).join(", ");
    const image = svg("svg", { width, height, role: "img", "aria-label": `${label} over time` });
    for (let tick = 0; tick <= steps; tick++) {
      const level = Math.round(y(tick * step)) + 0.5;
      image.append(
        svg("path", { class: "grid", d: `M${MARGIN.left} ${level}H${width}` }),
        svg("text", { x: MARGIN.left - 8, y: level + 4, "text-anchor": "end" }, tick ? this.#format(tick * step) : "0"),
      );
    }
    const interval = span / (width < 480 ? 2 : span === 300_000 ? 5 : 4);
    for (let at = Math.floor(end / interval) * interval; at >= end - span; at -= interval) {
      if (x(at) < width - 24) image.append(svg("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, clock(at)));
    }
    for (const { tone, value, hideZero } of this.#series) {
      if (hideZero && samples.every((sample) => !value(sample))) continue;
      for (const run of runs(samples, value)) {
        const points = run.map(([at, value]) => `${x(at).toFixed(1)} ${y(value).toFixed(1)}`).join("L");
        const area = `M${points}V${floor}H${x(run[0]?.[0] ?? end)}Z`;
        // `h0` gives a lone point a round cap to show.
        image.append(svg("path", { class: `area ${tone}`, d: area }), svg("path", { class: `line ${tone}`, d: `M${points}h0` }));
      }
    }

    const pointer = this.#pointer;
    const pointed = pointer === null ? undefined : samples.find((sample) => x(sample.at + 500) >= pointer);
    if (pointed) image.append(svg("path", { class: "cursor", d: `M${x(pointed.at)} ${MARGIN.top}V${floor}` }));
    this.#box.replaceChildren(image);

    const shown = pointed ?? samples.at(-1);
    const keys = this.#series.map(({ label, tone, value }) => {
      const figure = shown ? value(shown) : null;
      return el(`span.key.${tone}`, `${label} `, el("b", figure === null ? "–" : this.#format(figure)));
    });
    this.#legend.replaceChildren(pointed ? clock(pointed.at) : "", ...keys);
  }
}

/**
 * The stretches that have values: a second with no requests has no latency.
 * @param {Sample[]} samples
 * @param {Series["value"]} read
 */
function runs(samples, read) {
  /** @type {[number, number][][]} */
  const all = [[]];
  for (const sample of samples) {
    const value = read(sample);
    if (value === null) all.push([]);
    else all.at(-1)?.push([sample.at, value]);
  }
  return all.filter((run) => run.length > 0);
}

/**
 * To 1, 2 or 5 times a power of ten.
 * @param {number} value
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/** @param {number} at */
function clock(at) {
  return new Date(at).toLocaleTimeString("en-GB");
}
