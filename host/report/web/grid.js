// A row of trials on a canvas. Only new cells are drawn, so the cost of an event does not grow with the row.

import { el } from "./dom.js";
import { whole } from "./format.js";

/** A cell is a square `size` wide, drawn in its colour. Each has a shape of its own. */
const CELLS = {
  p: { says: "Passed", colour: "--cell-pass", draw: (pen, size) => disc(pen, size, isTiny(size) ? 0.32 : 0.4) },
  q: { says: "Passed, and no fault fired", colour: "--cell-quiet", draw: (pen, size) => disc(pen, size, 0.24) },
  f: { says: "Failed", colour: "--cell-fail", draw: crossedSquare },
  u: { says: "Gave up, and said so", colour: "--cell-gave-up", draw: hollowDiamond },
  h: { says: "Handed to a person", colour: "--cell-hand", draw: triangle },
  g: {
    says: "Gap in the backend",
    colour: "--muted",
    draw: (pen, size) => pen.fillRect(0, size * 0.38, size, size * 0.24),
  },
};
const PITCH = { least: 4, most: 16, crossed: 7 };
/** Cells shrink until their row is about this tall. */
const WANTED_HEIGHT = 76;
const darkScheme = matchMedia("(prefers-color-scheme: dark)");

/**
 * With no room for a cross, a failure stands out as a full square among dots.
 * @param {number} size
 */
function isTiny(size) {
  return size < PITCH.crossed * devicePixelRatio;
}

/** @param {CanvasRenderingContext2D} pen @param {number} size @param {number} radius As a share of `size`. */
function disc(pen, size, radius) {
  pen.arc(size / 2, size / 2, size * radius, 0, 2 * Math.PI);
  pen.fill();
}

/** @param {CanvasRenderingContext2D} pen @param {number} size */
function triangle(pen, size) {
  pen.moveTo(size / 2, size * 0.05);
  pen.lineTo(size, size * 0.9);
  pen.lineTo(0, size * 0.9);
  pen.fill();
}

/** @param {CanvasRenderingContext2D} pen @param {number} size */
function hollowDiamond(pen, size) {
  const middle = size / 2;
  const outline = (reach) =>
    `M${middle} ${middle - reach}l${reach} ${reach}l${-reach} ${reach}l${-reach} ${-reach}z`;
  pen.fill(new Path2D(outline(middle) + (isTiny(size) ? "" : outline(size * 0.22))), "evenodd");
}

/** @param {CanvasRenderingContext2D} pen @param {number} size */
function crossedSquare(pen, size) {
  pen.roundRect(0, 0, size, size, size / 5);
  pen.fill();
  if (isTiny(size)) return;
  const [near, far] = [size * 0.3, size * 0.7];
  Object.assign(pen, { globalCompositeOperation: "destination-out", lineWidth: size / 8, lineCap: "round" });
  pen.stroke(new Path2D(`M${near} ${near}L${far} ${far}M${far} ${near}L${near} ${far}`));
}

/** @param {string} cell @param {number} size In device pixels. @param {HTMLCanvasElement} canvas */
function sprite(cell, size, canvas = el("canvas")) {
  canvas.width = canvas.height = size;
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(CELLS[cell].colour);
  CELLS[cell].draw(pen, size);
  return canvas;
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {HTMLCanvasElement} image
 * @param {number} step
 * @returns {CanvasPattern}
 */
function tiled(pen, image, step) {
  const tile = el("canvas", { width: step, height: step });
  tile.getContext("2d").drawImage(image, 0, 0);
  return pen.createPattern(tile, "repeat");
}

/** @param {AbortSignal} signal @returns {HTMLElement} */
export function gridLegend(signal) {
  const key = ([cell, { says }]) => {
    const canvas = el("canvas", { "aria-hidden": "true" });
    const draw = () => sprite(cell, Math.round(11 * devicePixelRatio), canvas);
    darkScheme.addEventListener("change", draw, { signal });
    return el("li", draw(), says);
  };
  return el("ul.legend", Object.entries(CELLS).map(key));
}

export class Grid {
  cells = "";
  #drawn = 0;
  #at = 0;
  #layout = null;
  #isDue = false;
  #canvas = el("canvas", { height: 0 });
  #cursor = el("span.cursor");
  #tip = el("span.tip");

  /** @param {{label: string, size: number, open: (index: number) => void, signal: AbortSignal}} row */
  constructor({ label, size, open, signal }) {
    this.size = size;
    // To a screen reader it is a slider over the trials, which says how each one went.
    const slider = {
      role: "slider",
      tabindex: 0,
      "aria-label": label,
      "aria-describedby": "grid-keys",
      "aria-valuemin": 1,
      "aria-valuemax": size,
    };
    const listeners = {
      onpointermove: (event) => this.#point(event),
      onclick: (event) => this.#point(event) && open(this.#at),
      onkeydown: (event) => this.#press(event, open),
    };
    this.element = el(".grid", { ...slider, ...listeners }, this.#canvas, this.#cursor, this.#tip);
    this.moveTo(0);

    const resizes = new ResizeObserver(() => this.element.clientWidth !== this.#layout?.width && this.#redraw());
    resizes.observe(this.element);
    signal.addEventListener("abort", () => resizes.disconnect());
    darkScheme.addEventListener("change", () => this.#redraw(), { signal });
  }

  /** @param {number} from @param {string} cells */
  add(from, cells) {
    this.cells = this.cells.slice(0, from) + cells;
    this.#drawSoon();
  }

  #drawSoon() {
    if (!this.#isDue) requestAnimationFrame(() => this.draw());
    this.#isDue = true;
  }

  /** In the next frame, since a ResizeObserver must not resize what it observes. */
  #redraw() {
    this.#layout = null;
    this.#drawSoon();
  }

  /** @param {number} width */
  #arrange(width) {
    const fitting = Math.floor(Math.sqrt((width * WANTED_HEIGHT) / this.size));
    const step = Math.round(Math.max(PITCH.least, Math.min(PITCH.most, fitting)) * devicePixelRatio);
    const pitch = step / devicePixelRatio;
    const columns = Math.max(1, Math.floor(width / pitch));
    const size = step - Math.max(1, Math.round(step / 6));
    const pen = this.#canvas.getContext("2d");
    const patterns = Object.fromEntries(Object.keys(CELLS).map((cell) => [cell, tiled(pen, sprite(cell, size), step)]));
    Object.assign(this.#canvas, { width: columns * step, height: Math.ceil(this.size / columns) * step });
    this.#canvas.style.width = `${columns * pitch}px`;
    this.element.style.setProperty("--cell", `${size / devicePixelRatio}px`);
    this.#layout = { width, step, pitch, columns, patterns };
    this.#drawn = 0;
  }

  /** Draws what is new. It does nothing until the grid is on the page. */
  draw() {
    this.#isDue = false;
    if (!this.#layout && this.element.clientWidth > 0) this.#arrange(this.element.clientWidth);
    if (!this.#layout) return;
    const { step, columns, patterns } = this.#layout;
    const pen = this.#canvas.getContext("2d");
    while (this.#drawn < this.cells.length) {
      // Like cells that are side by side take one call.
      const [first, cell] = [this.#drawn, this.cells[this.#drawn]];
      do this.#drawn++;
      while (this.cells[this.#drawn] === cell && this.#drawn % columns > 0);
      pen.fillStyle = patterns[cell];
      pen.fillRect((first % columns) * step, Math.floor(first / columns) * step, (this.#drawn - first) * step, step);
    }
    this.moveTo(this.#at);
  }

  /** @param {number} index */
  moveTo(index) {
    this.#at = Math.max(0, Math.min(index, this.cells.length - 1));
    const says = `Trial ${whole(this.#at + 1)}: ${CELLS[this.cells[this.#at]]?.says ?? "Running"}`;
    const { pitch, columns } = this.#layout ?? { pitch: 0, columns: 1 };
    const column = this.#at % columns;
    this.element.setAttribute("aria-valuenow", this.#at + 1);
    this.element.setAttribute("aria-valuetext", says);
    this.element.style.setProperty("--x", `${column * pitch}px`);
    this.element.style.setProperty("--y", `${Math.floor(this.#at / columns) * pitch}px`);
    this.element.style.setProperty("--along", column / columns);
    this.#tip.textContent = says;
  }

  /** @param {MouseEvent} event @returns {boolean} Whether it is on a trial. */
  #point({ clientX, clientY }) {
    if (!this.#layout) return false;
    const [{ left, top }, { pitch, columns }] = [this.#canvas.getBoundingClientRect(), this.#layout];
    const index =
      Math.floor((clientY - top) / pitch) * columns + Math.min(columns - 1, Math.floor((clientX - left) / pitch));
    this.moveTo(index);
    return index === this.#at && index < this.cells.length;
  }

  /** @param {KeyboardEvent} event @param {(index: number) => void} open */
  #press(event, open) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const [at, columns] = [this.#at, this.#layout?.columns ?? 1];
    const orHere = (found) => (found < 0 ? at : found);
    const next = {
      ArrowRight: at + 1,
      ArrowLeft: at - 1,
      ArrowDown: at + columns,
      ArrowUp: at < columns ? at : at - columns,
      Home: 0,
      End: this.size,
      n: orHere(this.cells.indexOf("f", at + 1)),
      p: orHere(this.cells.lastIndexOf("f", at - 1)),
      Enter: at,
    }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    this.moveTo(next);
    this.#cursor.scrollIntoView({ block: "nearest" });
    if (event.key === "Enter" && at < this.cells.length) open(at);
  }
}
