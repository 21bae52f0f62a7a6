// The summary, the matrix and the list. A run's `marks` has one character per case: its category, or "-".

const { absent, categories, headings, cases, runs, comparisons, texts } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

const PAGE = 50; // rows drawn at a time
const FEW_RUNS = 4; // up to this many columns leave room for the list beside them
const UNEXPECTED = ["fail", "error", "inconclusive", "unexpected pass", "newly unsupported"];
const WORST_FIRST = [...UNEXPECTED, "known", "expected", "unsupported", "pass"];

const opOf = (place) => texts[cases[place][1]];
const wordOf = (run, place) => categories[run.marks[place]];
const tone = (word) => word.replace(" ", "-");
const badge = (word, text = word) => el("span", { class: `badge ${tone(word)}` }, text);
const number = (count) => count.toLocaleString("en");
const count = (counts, word) => { counts[word] = (counts[word] ?? 0) + 1; };
const present = (counts) => categories.filter((word) => counts[word]);
const lowerIds = cases.map(([id]) => id.toLowerCase());
const operators = [...new Set([...cases.keys()].map(opOf))].sort((a, b) => a.localeCompare(b, "en"));

let scope = {}; // the chosen part of the matrix: op and run, one cause, or one case
let matching = []; // [run, case] pairs that pass the filters

function card(run) {
  const counts = {};
  for (const mark of run.marks) count(counts, categories[mark]);
  return el("div", { class: `card ${run.ok ? "pass" : "fail"}` },
    el("b", {}, run.name), " ", el("small", {}, run.variant),
    el("div", { class: "bar" }, present(counts).map((word) => el("i", { class: tone(word), style: `flex: ${counts[word]}` }))),
    el("div", { class: "badges" }, present(counts).map((word) => badge(word, `${number(counts[word])} ${word}`))),
    el("p", { class: "dim" }, el("span", { class: "conclusion" }, run.conclusion), " ", run.whose),
    run.advice && el("p", { class: "advice" }, run.advice),
    run.skipped.length && el("details", { class: "dim" }, el("summary", {}, "Skipped"), run.skipped.map((line) => el("p", {}, line))));
}

/** Draws the first items into `parent`, and a button for the next ones. */
function paged(parent, items, draw, start = 0) {
  parent.append(...items.slice(start, start + PAGE).map(draw));
  const left = items.length - start - PAGE;
  const click = (event) => { event.target.remove(); paged(parent, items, draw, start + PAGE); };
  if (left > 0) parent.append(el("button", { class: "control more", click }, `Show more (${number(left)} left)`));
  return parent;
}

function causesCard(run) {
  const row = ([kind, title, example, places], index) => el("div", {},
    kind !== run.causes[index - 1]?.[0] && el("h3", { class: kind }, headings[kind]),
    el("div", { class: "cause" },
      badge(kind, number(places.length)),
      el("button", { class: "link", click: () => choose({ run, title, example, places }) }, title),
      el("small", {}, cases[example][0])));
  return el("details", { class: "card", ...(runs.length <= FEW_RUNS && { open: "" }) },
    el("summary", {}, el("h2", {}, `Causes on ${run.name} ${run.variant} `, el("small", {}, run.causesSummary))),
    paged(el("div", {}), [...run.causes.entries()], ([index, cause]) => row(cause, index)));
}

function changesCard({ title, summary, run, changes }) {
  const row = ([kind, id, before, after, place]) => el("div", { class: "change" },
    badge(kind),
    kind === "removed" ? id : el("button", { class: "link", click: () => choose({ run: runs[run], place }) }, id),
    el("small", {}, `${before} → ${after}`));
  return el("div", { class: "card" },
    el("h2", {}, title, " ", el("small", {}, summary)), paged(el("div", { class: "rows" }), changes, row));
}

function applyFilters() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const [status, dtype, backend] = ["status", "dtype", "backend"].map((id) => byId(id).value);
  const shown = backend ? [runs[backend]] : runs;
  const hasStatus = (word, details) =>
    status === "unexpected" ? UNEXPECTED.includes(word)
    : status === "wrong" ? /^(fail|error)/.test(texts[details?.verdict ?? 0])
    : !status || word === status;
  const said = (details) => ["verdict", "message", "note"].map((key) => texts[details[key] ?? 0]).join("\n").toLowerCase();
  const hasWords = (place, details) =>
    words.every((word) => lowerIds[place].includes(word) || (details && (details.said ??= said(details)).includes(word)));

  // A cell counts all its cases of the dtype, so that hiding the passes does not change a score.
  const cells = new Map(operators.map((op) => [op, shown.map(() => ({}))]));
  const found = new Set();
  matching = [];
  cases.forEach(([, , type], place) => {
    if (dtype && texts[type] !== dtype) return;
    const row = cells.get(opOf(place));
    shown.forEach((run, column) => {
      const word = wordOf(run, place);
      if (!word) return;
      count(row[column], word);
      if (hasStatus(word, run.details[place]) && hasWords(place, run.details[place])) {
        matching.push([run, place]);
        found.add(opOf(place));
      }
    });
  });
  if (!found.has(scope.op) || (scope.run && !shown.includes(scope.run))) scope = {};
  // The operators of which nothing runs get a row only when someone looks for them.
  const folded = words.length || status === "unsupported" ? [] : absent.operators;
  byId("absent").textContent = folded.length ? absent.line : "";
  drawMatrix(shown, [...cells].filter(([op]) => found.has(op) && !folded.includes(op)));
  drawList();
}

function drawMatrix(shown, rows) {
  const button = (part, attributes, text) => el("button", {
    ...attributes,
    "aria-pressed": part.op === scope.op && part.run === scope.run,
    click: (event) => choose(part, event.target),
  }, text);
  const cell = (op, run, counts) => {
    const words = present(counts);
    if (!words.length) return el("td", {}, "–");
    const total = words.reduce((sum, word) => sum + counts[word], 0);
    // A dtype that a backend lacks does not spoil an operator that passes in the others.
    const worst = WORST_FIRST.find((word) => counts[word] && !(word === "unsupported" && counts.pass));
    const title = words.map((word) => `${counts[word]} ${word}`).join(", ");
    return el("td", {}, button({ op, run }, { class: tone(worst), title, "aria-label": `${op} on ${run.name}: ${title}` },
      `${counts.pass ?? 0}/${total}`));
  };
  document.querySelector("main").className = shown.length <= FEW_RUNS ? "few" : "";
  byId("matrix").replaceChildren(
    el("thead", {}, el("tr", {}, el("th", {}, "Operator"), shown.map((run) => el("th", {}, run.name, el("small", {}, run.variant))))),
    el("tbody", {}, rows.map(([op, row]) =>
      el("tr", {}, el("th", { scope: "row" }, button({ op }, {}, op)), row.map((counts, column) => cell(op, shown[column], counts))))));
}

function choose(part, button) {
  scope = part;
  document.querySelector('#matrix [aria-pressed="true"]')?.setAttribute("aria-pressed", false);
  button?.setAttribute("aria-pressed", true);
  drawList();
  const { top } = byId("scope").getBoundingClientRect();
  if (top < 0 || top > innerHeight * 0.7) byId("scope").scrollIntoView();
}

function drawList() {
  const single = scope.place !== undefined;
  const groups = Object.fromEntries(WORST_FIRST.map((word) => [word, []]));
  const chosen = single ? [scope.place] : scope.places && [...new Set([scope.example, ...scope.places])];
  for (const pair of chosen?.map((place) => [scope.run, place]) ?? matching) {
    const [run, place] = pair;
    if ((scope.op ?? opOf(place)) === opOf(place) && (scope.run ?? run) === run) groups[wordOf(run, place)].push(pair);
  }
  const listed = Object.values(groups).flat();
  const title = `${scope.title ?? scope.op ?? "Results"}${scope.run && !scope.title ? ` on ${scope.run.name}` : ""} `;
  byId("scope").replaceChildren(title, el("small", {}, listed.length ? `${number(listed.length)}, worst first` : "none match"));
  if (chosen || scope.op !== undefined) byId("scope").append(el("button", { class: "control", click: () => choose({}) }, "Show all"));
  byId("results").replaceChildren();
  paged(byId("results"), listed, result);
  if (listed.length && (single || wordOf(...listed[0]) !== "pass")) byId("results").firstChild.open = true;
}

function result([run, place]) {
  const word = wordOf(run, place);
  const verdict = texts[run.details[place]?.verdict] ?? word;
  const toggle = ({ target }) => { if (target.children.length === 1) target.append(explanation(run, place)); };
  return el("details", { class: "result", toggle },
    el("summary", {},
      badge(word, verdict.startsWith(word) ? verdict : `${word}: ${verdict}`),
      el("code", {}, cases[place][0]),
      runs.length > 1 && el("small", {}, `${run.name} ${run.variant}`)));
}

function explanation(run, place) {
  const details = run.details[place] ?? {};
  const text = (key) => texts[details[key] ?? 0];
  const command = el("pre", {}, text("rerun"));
  const copy = () => {
    getSelection().selectAllChildren(command);
    navigator.clipboard?.writeText(text("rerun")).catch(() => {}); // if refused, it is selected for Ctrl-C
  };
  return el("div", { class: "body" },
    el("p", { class: "dim" }, run.whose),
    text("note") && el("p", {}, wordOf(run, place) === "known" && el("b", {}, "Known defect: "), text("note")),
    text("why") && el("p", { class: "why" }, el("b", {}, "Why this case: "), text("why")),
    text("blamed") && el("p", { class: "blame" }, el("b", {}, "Operator at fault: "), text("blamed")),
    text("message") && el("pre", { class: "message" }, text("message")),
    details.mismatch && mismatchFigures(details.mismatch, texts),
    text("graph") && [el("h3", {}, "Forward graph"), el("div", { class: "panels" },
      text("drawing") && graphFigure(JSON.parse(text("drawing")), text("blamedOutput")), el("pre", {}, text("graph")))],
    text("rerun") && [el("h3", {}, "Rerun"),
      el("div", { class: "rerun" }, command, el("button", { class: "control", click: copy }, "Copy"))]);
}

const option = (value, text = value) => el("option", { value }, text);
const used = categories.filter((_, mark) => runs.some((run) => run.marks.includes(mark)));
byId("runs").append(...runs.map(card));
byId("runs").classList.toggle("many", runs.length > FEW_RUNS); // one row, so that the matrix stays in view
byId("causes").append(...runs.filter((run) => run.causes.length).map(causesCard));
byId("changes").append(...comparisons.map(changesCard));
byId("legend").append(...used.map((word) => badge(word)));
byId("status").append(...used.map((word) => option(word)));
byId("dtype").append(...[...new Set(cases.map(([, , type]) => texts[type]))].sort().map((type) => option(type)));
byId("backend").append(...runs.map((run, column) => option(column, `${run.name} ${run.variant}`)));
byId("backend").hidden = runs.length < 2;
byId("filters").addEventListener("input", applyFilters);
applyFilters();
