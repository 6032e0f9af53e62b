"use strict";
// Users' text reaches the page only through textContent and fillText.

const FONT = "12px system-ui, sans-serif";
const FAINT = "rgba(128, 128, 128, 0.12)";
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const count = (value) => value.toLocaleString("en");
const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;

function seconds(value) {
  const [scale, unit] = value >= 0.1 ? [1, "s"] : value >= 1e-4 ? [1e3, "ms"] : [1e6, "us"];
  return `${Number((value * scale).toPrecision(3))} ${unit}`;
}

function bytes(value) {
  return value >= 1e9 ? `${(value / 1e9).toFixed(2)} GB` : `${(value / 1e6).toFixed(1)} MB`;
}

/** 0, and then the total after each value. */
function runningTotals(values) {
  const totals = new Float64Array(values.length + 1);
  values.forEach((value, at) => (totals[at + 1] = totals[at] + value));
  return totals;
}

/** The last index whose value is at most `value`, or -1. */
function floorIndex(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** At most about `most` round numbers from `low` to `high`. */
function ticks(low, high, most, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const factor = [1, 2, 5, 10, 20].find((it) => (high - low) / (power * it) <= most);
  const step = Math.max(power * factor, least);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, at) => Number(((first + at) * step).toPrecision(14)));
}

/** Clears a canvas, and sizes it for the screen. */
function penFor(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: FONT, taken: [] });
}

/** Text that is cut to `room` and moved onto the canvas. It is left out where it would touch another. */
function write(pen, text, x, y, { centred = false, room = pen.canvas.clientWidth, ink } = {}) {
  const letters = [...text];
  while (pen.measureText(text).width > room) {
    letters.pop();
    if (letters.length < 4) return;
    text = `${letters.join("")}\u2026`;
  }
  const width = pen.measureText(text).width;
  const left = clamp(x - (centred * width) / 2, 0, pen.canvas.clientWidth - width);
  if (pen.taken.some((it) => it.y === y && left < it.right + 6 && it.left < left + width + 6)) return;
  pen.taken.push({ y, left, right: left + width });
  pen.fillStyle = ink ?? getComputedStyle(pen.canvas).color;
  pen.fillText(text, left, y);
}

/** Black or white, whichever has more contrast with a colour such as "#0072B2". */
function inkOn(colour) {
  const linear = (at) => ((parseInt(colour.slice(at, at + 2), 16) / 255 + 0.055) / 1.055) ** 2.4;
  return 0.2126 * linear(1) + 0.7152 * linear(3) + 0.0722 * linear(5) > 0.179 ? "#000" : "#fff";
}

/** Ticks as [time, label]. Where times have many digits, those after the first count from it. */
function timeTicks(low, high, width) {
  const times = ticks(low, high, Math.max(width / 90, 5));
  const inUnit = (value, size) => {
    const [scale, unit] = size >= 0.5 ? [1, "s"] : size >= 5e-4 ? [1e3, "ms"] : [1e6, "us"];
    return `${Number((value * scale).toPrecision(14))} ${unit}`;
  };
  const labels = times.map((it) => inUnit(it, high));
  const isLong = labels.some((it) => it.length > 8);
  const since = (time) => `+${inUnit(Number((time - times[0]).toPrecision(3)), high - low)}`;
  return times.map((time, at) => [time, isLong && at ? since(time) : labels[at]]);
}

function fill(pen, colour, ...box) {
  pen.fillStyle = colour;
  pen.fillRect(...box);
}

/** Shows the lines that `describe(event)` gives, beside the pointer. */
function withTip(element, describe) {
  const tip = document.getElementById("tip");
  const show = (event) => {
    tip.textContent = describe(event).filter(Boolean).join("\n");
    tip.hidden = !tip.textContent;
    tip.style.left = "0";
    const [room, below] = [document.documentElement.clientWidth, event.clientY + 18];
    const top = below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 8;
    tip.style.left = `${clamp(event.clientX + 12, 0, room - tip.offsetWidth - 4)}px`;
    tip.style.top = `${top}px`;
  };
  element.addEventListener("pointermove", show);
  element.addEventListener("pointerdown", show);
  element.addEventListener("mouseleave", () => (tip.hidden = true));
  addEventListener("scroll", () => (tip.hidden = true));
}

function keepDrawn(draw) {
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  draw();
}

function batchName(batches, group) {
  const [first, size] = [count(batches.numbers[group]), batches.sizes[group]];
  const name = size === 1 ? `batch ${first}` : `${count(size)} batches from ${first}`;
  return batches.passes ? `${name} of ${batches.passNames[batches.passes[group]]}` : name;
}
