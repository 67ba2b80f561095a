// Draws the heat maps and runs the table. Names only ever become text nodes, never markup.
"use strict";

const PAGE = 100; // rows added at a time: the document stays small however many tensors there are
const EXACT = 999;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function figure(value) {
  if (value === null) return "–";
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e3);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(2);
}

// The colours are translucent, so one drawing suits the light page and the dark.
const COOL = [[64, 188, 216], [54, 115, 214]];
const HOT = [[245, 184, 61], [224, 68, 53]];

function heatColour(level, [from, to]) {
  if (level < 0) return "#a347e6";
  const t = level / 100;
  return `rgb(${from.map((start, at) => start + (to[at] - start) * t).join(" ")} / ${t ** 0.8})`;
}

function drawHeatMap(canvas, { matrix, cell, peak, levels }) {
  canvas.height = levels.length;
  canvas.width = levels[0].length;
  const context = canvas.getContext("2d");
  const ramp = canvas.closest(".faulty") ? HOT : COOL;
  levels.forEach((row, y) =>
    row.forEach((level, x) => {
      context.fillStyle = heatColour(level, ramp);
      context.fillRect(x, y, 1, 1);
    }),
  );
  const index = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  const span = (axis, at) => `${at * cell[axis]}:${Math.min((at + 1) * cell[axis], matrix[axis])}`;
  canvas.addEventListener("mousemove", (event) => {
    const y = index(event.offsetY / canvas.clientHeight, canvas.height);
    const x = index(event.offsetX / canvas.clientWidth, canvas.width);
    const level = levels[y][x];
    const error = level < 0 ? "NaN or infinity differs" : `about ${figure((peak * level) / 100)}`;
    canvas.title = `rows ${span(0, y)}, columns ${span(1, x)}: ${error}`;
  });
}

const tensors = data.rows.map(
  ([name, kind, layer, ok, sqnr, max, mean, rmse, cosine, findings], index) => ({
    index, name, kind, layer, ok, sqnr, max, mean, rmse, cosine, findings,
    rank: ok ? 10 * EXACT + (sqnr ?? EXACT) : (sqnr ?? -EXACT),
    text: [name, ...findings.flat()].join(" ").toLowerCase(),
  }),
);

const view = { key: "rank", direction: 1, narrowing: null, matches: [] };
const body = byId("tensors").tBodies[0];
const headers = [...byId("tensors").tHead.rows[0].cells];
const naturally = new Intl.Collator("en", { numeric: true }).compare;

function tableRow(tensor) {
  const sqnr = tensor.sqnr === EXACT ? "exact" : (tensor.sqnr?.toFixed(1) ?? "–");
  const findings = tensor.findings.map(([severity, code, message]) =>
    element("p", "finding", element("span", `tag ${severity}`, code), " ", message),
  );
  return element(
    "tr",
    "",
    element("td", "", tensor.index + 1),
    element("td", "name", tensor.name),
    element("td", tensor.ok ? "" : "failing", sqnr),
    ...[tensor.max, tensor.mean, tensor.rmse].map((value) => element("td", "", figure(value))),
    element("td", "", tensor.cosine?.toFixed(6) ?? "–"),
    element("td", "", ...(findings.length ? findings : [tensor.ok ? "ok" : "failed"])),
  );
}

function showMore() {
  body.append(...view.matches.slice(body.rows.length, body.rows.length + PAGE).map(tableRow));
  const [shown, total] = [body.rows.length, view.matches.length];
  byId("count").textContent = `Showing ${shown.toLocaleString("en")} of ${total.toLocaleString("en")}`;
  byId("more").hidden = shown === total;
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const onlyFailed = byId("only-failed").checked;
  view.matches = tensors.filter(
    (tensor) =>
      !(onlyFailed && tensor.ok) &&
      (!view.narrowing || view.narrowing(tensor)) &&
      words.every((word) => tensor.text.includes(word)),
  );
  body.replaceChildren();
  showMore();
}

// What could not be measured goes last in either direction.
function sort() {
  const { key, direction } = view;
  const order = key === "name" ? naturally : (a, b) => a - b;
  tensors.sort(
    (a, b) =>
      (a[key] === null) - (b[key] === null) || direction * order(a[key], b[key]) || a.index - b.index,
  );
  for (const header of headers) {
    const state = direction > 0 ? "ascending" : "descending";
    header.ariaSort = header.dataset.key === key ? state : null;
  }
  filter();
}

function narrow(label, test) {
  view.narrowing = test;
  byId("narrowed").hidden = !test;
  byId("narrowed").textContent = `${label} ×`;
  filter();
  byId("all").scrollIntoView({ behavior: "smooth" });
}

for (const header of headers) {
  header.addEventListener("click", () => {
    const { key } = header.dataset;
    const worstFirst = ["max", "mean", "rmse"].includes(key) ? -1 : 1;
    view.direction = key === view.key ? -view.direction : worstFirst;
    view.key = key;
    sort();
  });
}

for (const button of document.querySelectorAll("[data-code]")) {
  const { code } = button.dataset;
  const has = (tensor) => tensor.findings.some((finding) => finding[1] === code);
  button.addEventListener("click", () => narrow(code, has));
}

byId("overview")?.addEventListener("click", ({ target }) => {
  if (!target.title) return;
  const { kind } = target.closest("tr").dataset;
  const { first, last } = target.dataset;
  const layers = first ? `, layer ${first === last ? first : `${first} to ${last}`}` : "";
  const within = (layer) => !first || (layer !== null && layer >= first && layer <= last);
  narrow(kind + layers, (tensor) => tensor.kind === kind && within(tensor.layer));
});

byId("narrowed").addEventListener("click", () => narrow("", null));
byId("filter").addEventListener("input", filter);
byId("only-failed").addEventListener("change", filter);
byId("more").addEventListener("click", showMore);

document.querySelectorAll("canvas").forEach((canvas, at) => drawHeatMap(canvas, data.maps[at]));
sort();
