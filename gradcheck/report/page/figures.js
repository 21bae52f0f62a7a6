"use strict";
// The pictures of one failure. Text enters the page only through append() and setAttribute(), never as markup.

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(key, value);
    else node.setAttribute(key, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const figure = (caption, content) => el("figure", {}, el("figcaption", {}, caption), el("div", {}, content));

const WIDEST_ROW = 16; // elements; a longer last axis wraps
const PALEST = 35; // per cent of full colour, for an error just over its allowance

/** The error heat map, and expected beside actual. Each row is a run along the last axis. */
function mismatchFigures(mismatch, texts) {
  const shape = mismatch.shape.map(Number);
  const name = texts[mismatch.name];
  const [wanted, got] = texts[mismatch.worst].split(" ");
  const element = (index) => (index.length ? `${name}[${index.join(", ")}]` : name);
  const heading = [
    el("h3", {}, `${mismatch.forward ? "Output" : "Gradient of"} ${name} `, el("small", {}, `shape [${shape.join(", ")}]`)),
    el("p", { class: "dim" }, `Worst: ${element(mismatch.index)}, expected ${wanted} ± ${texts[mismatch.allowed]}, got ${got}`),
  ];
  if (!mismatch.tensors) return heading;

  const [expected, actual, errorTexts] = mismatch.tensors.map((place) => texts[place].split(" "));
  const errors = errorTexts.map((text) => (text === "inf" ? Infinity : Number(text)));
  const largest = Math.max(2, ...errors.filter(Number.isFinite));
  const worst = mismatch.index.reduce((flat, place, axis) => flat * shape[axis] + place, 0);
  const indexOf = (flat) => shape.map((size, axis) => Math.floor(flat / shape.slice(axis + 1).reduce((a, b) => a * b, 1)) % size);
  const last = shape.at(-1) ?? 1;
  const rows = [];
  errors.forEach((_, flat) => ((flat % last) % WIDEST_ROW ? rows.at(-1).push(flat) : rows.push([flat])));

  function cell(flat, values) {
    const error = errors[flat];
    const heat = PALEST + (100 - PALEST) * Math.min(1, Math.log(error) / Math.log(largest));
    const verdict = Number.isNaN(error) ? "not judged" : `${errorTexts[flat]} × the allowed error`;
    return el("td", {
      class: `${error > 1 ? "off" : Number.isNaN(error) ? "unknown" : ""} ${flat === worst ? "worst" : ""}`,
      style: error > 1 ? `--heat: ${heat}%` : "",
      title: `${element(indexOf(flat))}: expected ${expected[flat]}, got ${actual[flat]}; ${verdict}`,
    }, values && (values === expected && values[flat] === "nan" ? "?" : values[flat]));
  }
  const table = (kind, values) => el("table", { class: `tensor ${kind}` }, rows.map((row) =>
    el("tr", {}, rows.length > 1 && el("th", {}, indexOf(row[0]).join(",")), row.map((flat) => cell(flat, values)))));
  const figures = [figure("Error", table("heat")), figure("Expected", table("wanted", expected)), figure("Actual", table("got", actual))];
  const panes = figures.map((item) => item.lastChild);
  for (const pane of panes) pane.addEventListener("scroll", () => panes.forEach((other) => { other.scrollTop = pane.scrollTop; }));
  return [
    heading,
    el("div", { class: "panels" }, figures),
    el("p", { class: "dim" }, "Green is within the allowed error. Deeper red is further beyond it, on a log scale. Grey was not judged."),
  ];
}

const BOX = { height: 24, rowStep: 50, gap: 14, letter: 7.3, padding: 18, letters: 28 }; // pixels, for the 12px font

/** The graph from top to bottom: each box one row below the lowest that it reads. */
function graphFigure(drawing, blamed) {
  const producers = new Map();
  const boxes = drawing.map(([kind, title, inputs, outputs]) => {
    const sources = inputs.map((name) => producers.get(name)).filter(Boolean);
    const label = title.length > BOX.letters ? `${title.slice(0, BOX.letters - 1)}…` : title;
    const row = Math.max(-1, ...sources.map((source) => source.row)) + 1;
    const box = { kind, title, label, sources, row, width: label.length * BOX.letter + BOX.padding };
    box.blamed = kind === "node" && Boolean(blamed) && outputs.includes(blamed);
    for (const name of outputs.filter(Boolean)) producers.set(name, box);
    return box;
  });
  for (const box of boxes.filter((box) => !box.sources.length)) {
    const readers = boxes.filter((other) => other.sources.includes(box));
    if (readers.length) box.row = Math.min(...readers.map((reader) => reader.row)) - 1;
  }
  const rows = [];
  for (const box of boxes) (rows[box.row] ??= []).push(box);
  const widthOf = (row) => row.reduce((sum, box) => sum + box.width + BOX.gap, 0);
  const width = Math.max(0, ...rows.filter(Boolean).map(widthOf)) + 2 * BOX.gap;
  rows.forEach((row, place) => {
    let left = (width - widthOf(row) + BOX.gap) / 2;
    for (const box of row) {
      Object.assign(box, { left, x: left + box.width / 2, y: 1 + place * BOX.rowStep });
      left += box.width + BOX.gap;
    }
  });
  const edge = (from, to) => {
    const top = from.y + BOX.height;
    const middle = (top + to.y) / 2;
    const bow = to.row - from.row > 1 ? (from.x < width / 2 ? -1 : 1) * BOX.rowStep * 1.5 : 0; // around the rows between
    return svg("path", { d: `M${from.x} ${top}C${from.x + bow} ${middle} ${to.x + bow} ${middle} ${to.x} ${to.y}` });
  };
  const height = Math.max(0, rows.length - 1) * BOX.rowStep + BOX.height + 2;
  return el("figure", {}, el("div", {}, svg("svg", { width, height, role: "img", "aria-label": "The forward graph" },
    boxes.map((box) => box.sources.map((source) => edge(source, box))),
    boxes.map((box) => svg("g", { class: `${box.kind} ${box.blamed ? "blamed" : ""}` },
      svg("title", {}, box.title),
      svg("rect", { x: box.left, y: box.y, width: box.width, height: BOX.height, rx: box.kind === "node" ? 5 : 12 }),
      svg("text", { x: box.x, y: box.y + BOX.height / 2 }, box.label))))));
}
