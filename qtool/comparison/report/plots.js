// Draws a tensor's heat map and histogram. Names only ever become text nodes, never markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const whole = (count) => count.toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

function figure(value) {
  if (value === null) return "–";
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e3);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(2);
}

// A plot's size, and the area inside its axes.
const [WIDTH, HEIGHT] = [280, 150];
const AREA = { left: 40, top: 6, width: 238, height: 124 };
const across = (share) => AREA.left + share * AREA.width;
const down = (share) => AREA.top + share * AREA.height;

// Ticks are [share of the axis, label]; those of `ys` count from the top.
function emptyPlot(label, xs, ys, ...caption) {
  const plot = byId("plot").content.firstElementChild.cloneNode(true);
  const svg = plot.querySelector("svg");
  svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  svg.ariaLabel = label;
  const draw = (tag, attributes, text = "", parent = svg) => {
    const node = document.createElementNS(svg.namespaceURI, tag);
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    node.textContent = text;
    return parent.appendChild(node);
  };
  draw("path", { class: "axis", d: `M${across(0)} ${down(0)}V${down(1)}H${across(1)}` });
  for (const [share, text] of xs) {
    const anchor = share === 0 ? "start" : share > 0.9 ? "end" : "middle";
    draw("path", { class: "axis", d: `M${across(share)} ${down(1)}v4` });
    draw("text", { x: across(share), y: down(1) + 16, "text-anchor": anchor }, text);
  }
  for (const [share, text] of ys) {
    draw("path", { class: "axis", d: `M${across(0)} ${down(share)}h-4` });
    draw("text", { x: across(0) - 6, y: down(share) + 4, "text-anchor": "end" }, text);
  }
  plot.querySelector("figcaption").append(...caption);
  return [plot, draw];
}

// The colours are translucent, so one drawing suits the light page and the dark.
const COOL = [[64, 188, 216], [54, 115, 214]];
const HOT = [[245, 184, 61], [224, 68, 53]];
const [PEAK, MISMATCH] = [254, 255];
const MOST_RINGS = 24;

function heatColour(level, [from, to]) {
  if (level === MISMATCH) return [163, 71, 230, 255];
  const t = level / PEAK;
  return [...from.map((start, at) => start + (to[at] - start) * t), 255 * t ** 0.8];
}

function heatMap({ matrix, cell, peak, levels: encoded }, ramp) {
  const levels = Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt(0));
  const [rows, columns] = matrix.map((length, axis) => Math.ceil(length / cell[axis]));
  const ticks = (length, drawn) =>
    [...new Set([0, Math.floor(length / 2), length])].map((at) => [at / drawn, at < 1e4 ? at : compact(at)]);
  const key = element("span", "", "0 ", element("i", "heat"), ` ${figure(peak)}`);
  const [plot, draw] = emptyPlot(
    "Heat map of the error",
    ticks(matrix[1], columns * cell[1]),
    ticks(matrix[0], rows * cell[0]),
    element("span", "", "RMSE by row, column"),
    key,
    ...(levels.includes(MISMATCH) ? [element("span", "", element("i", "mismatch"), " NaN or infinity")] : []),
  );
  const canvas = Object.assign(element("canvas", ""), { width: columns, height: rows });
  const pixels = new ImageData(columns, rows);
  levels.forEach((level, at) => pixels.data.set(heatColour(level, ramp), 4 * at));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  for (const [side, size] of Object.entries({ left: WIDTH, top: HEIGHT, width: WIDTH, height: HEIGHT })) {
    canvas.style[side] = `${(100 * AREA[side]) / size}%`;
  }
  const index = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  const span = (axis, at) => `${at * cell[axis]}:${Math.min((at + 1) * cell[axis], matrix[axis])}`;
  canvas.addEventListener("mousemove", (event) => {
    const y = index(event.offsetY / canvas.clientHeight, rows);
    const x = index(event.offsetX / canvas.clientWidth, columns);
    const level = levels[y * columns + x];
    const error = level === MISMATCH ? "NaN or infinity differs" : `about ${figure((peak * level) / PEAK)}`;
    canvas.title = `rows ${span(0, y)}, columns ${span(1, x)}: ${error}`;
  });
  plot.querySelector(".frame").prepend(canvas);
  // A cell can be two pixels wide, so a few that hold NaN or infinity get a ring each.
  const mismatches = [...levels.keys()].filter((at) => levels[at] === MISMATCH);
  for (const at of mismatches.length <= MOST_RINGS ? mismatches : []) {
    const [y, x] = [Math.floor(at / columns), at % columns];
    draw("circle", { cx: across((x + 0.5) / columns), cy: down((y + 0.5) / rows), r: 7 });
  }
  return plot;
}

function histogram({ largest, counts }) {
  // The scale starts below 1, so that a single value has a bar.
  const decades = Math.log10(Math.max(1, ...counts));
  const top = (count) => 1 - (Math.log10(count) + 0.3) / (decades + 0.3);
  const ys = [];
  for (let power = 0; power <= decades; power += Math.ceil((decades + 1) / 5)) {
    ys.push([top(10 ** power), compact(10 ** power)]);
  }
  const xs = largest ? [[0, figure(-largest)], [0.5, 0], [1, figure(largest)]] : [[0.5, 0]];
  const [plot, draw] = emptyPlot("Histogram of the error", xs, ys, "Count of B − A, on a log scale");
  for (const [share] of ys) draw("path", { class: "rule", d: `M${across(0)} ${down(share)}H${across(1)}` });
  const edge = (at) => figure(((2 * at) / counts.length - 1) * largest);
  counts.forEach((count, at) => {
    if (!count) return;
    const [x, y] = [across((at + 0.1) / counts.length), down(top(count))];
    const bar = draw("rect", { x, y, width: (0.8 * AREA.width) / counts.length, height: down(1) - y });
    draw("title", {}, `${edge(at)} to ${edge(at + 1)}: ${whole(count)}`, bar);
  });
  draw("path", { class: "zero", d: `M${across(0.5)} ${down(0)}V${down(1)}` });
  return plot;
}

// What an opened row and a card show.
function details({ shape, about, ok, sqnr, max, rmse, cosine, plot }) {
  const facts = [shape.join(" × ") || "scalar", about];
  if (max) facts.push(`max error ${figure(max)}`, `RMSE ${figure(rmse)}`);
  if (max && cosine !== null) facts.push(`cosine ${cosine.toFixed(5)}`);
  if (!plot) {
    const why = sqnr === null ? "it was not compared" : max === 0 ? "A and B are equal" : "worse tensors took the room";
    facts.push(`no plots, since ${why}`);
  }
  const plots = plot ? [heatMap(plot, ok ? COOL : HOT), histogram(plot)] : [];
  return element(
    "div",
    ok ? "details" : "details faulty",
    element("p", "aside", facts.filter(Boolean).join(" · ")),
    element("div", "plots", ...plots),
  );
}
