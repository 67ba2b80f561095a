// Runs the table of all tensors.

const PAGE = 100; // rows added at a time: the document stays small however many tensors there are
const EXACT = 999;

const tensors = JSON.parse(byId("data").textContent).rows.map(
  ([name, kind, layer, ok, sqnr, max, mean, rmse, cosine, kl, rank, shape, about, findings, plot], index) => ({
    index, name, kind, layer, ok, sqnr, max, mean, rmse, cosine, kl, rank, shape, about, findings, plot,
    text: [name, ...findings.flat()].join(" ").toLowerCase(),
  }),
);

const view = { key: "rank", direction: 1, narrowing: null, origin: null, matches: [], shown: 0 };
const opened = new Set();
const body = byId("tensors").tBodies[0];
const headers = [...byId("tensors").tHead.rows[0].cells];
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const has = (tensor, code) => tensor.findings.some((finding) => finding[1] === code);

function sqnrOf(tensor) {
  if (has(tensor, "nonfinite")) return "not finite";
  return tensor.sqnr === EXACT ? "exact" : (tensor.sqnr?.toFixed(1) ?? "–");
}

function verdictOf({ ok, sqnr, findings }) {
  const lines = findings.map(([severity, code, message]) =>
    element("p", "finding", element("span", `tag ${severity}`, code), " ", element("span", "major", message)),
  );
  if (ok && sqnr === null) lines.unshift("skipped");
  return lines.length ? lines : ["ok"];
}

const CELLS = {
  index: (tensor) => [tensor.index + 1],
  name: (tensor) => [element("button", tensor.plot ? "name plotted" : "name", tensor.name)],
  sqnr: (tensor) => [element("span", tensor.ok ? "" : "failing", sqnrOf(tensor))],
  cosine: (tensor) => [tensor.cosine?.toFixed(6) ?? "–"],
  rank: verdictOf,
};

// On a narrow page the verdict has no room for its message, so the opened row has it.
function detailRow(tensor) {
  const messages = tensor.findings.map((finding) => element("p", "finding narrow", finding[2]));
  const cell = element("td", "", ...messages, details(tensor));
  cell.colSpan = headers.filter((header) => header.offsetWidth).length;
  return element("tr", "opened", cell);
}

function appendRow(tensor) {
  const cells = headers.map(({ className, dataset: { key } }) =>
    element("td", `${className} of-${key}`, ...(CELLS[key]?.(tensor) ?? [figure(tensor[key])])),
  );
  const row = body.appendChild(element("tr", "tensor", ...cells));
  const button = row.querySelector("button");
  const show = () => {
    button.ariaExpanded = opened.has(tensor);
    if (opened.has(tensor)) row.after(detailRow(tensor));
    else if (row.nextSibling?.matches(".opened")) row.nextSibling.remove();
  };
  row.addEventListener("click", ({ target }) => {
    if (target !== button && !getSelection().isCollapsed) return;
    if (!opened.delete(tensor)) opened.add(tensor);
    show();
  });
  show();
  return button;
}

// Returns the first new row's button.
function showMore() {
  const buttons = view.matches.slice(view.shown, view.shown + PAGE).map(appendRow);
  view.shown += buttons.length;
  byId("count").textContent = `Showing ${whole(view.shown)} of ${whole(view.matches.length)}`;
  byId("more").hidden = view.shown === view.matches.length;
  return buttons[0];
}

// A glob is held to whole names, as by --include, unless that finds nothing.
function matcher(word) {
  const isPlain = (tensor) => tensor.text.includes(word);
  if (!/[*?[]/.test(word)) return isPlain;
  const pattern = word.replace(/\*+|\[(!?)([^\]\\]+)\]|\W/g, (part, not, set) =>
    set ? `[${not && "^"}${set}]` : ({ "*": ".*", "?": "." }[part[0]] ?? `\\${part}`),
  );
  try {
    const [entire, partial] = [`^${pattern}$`, pattern].map((source) => new RegExp(source, "is"));
    const glob = tensors.some((tensor) => entire.test(tensor.name)) ? entire : partial;
    return (tensor) => glob.test(tensor.name) || isPlain(tensor);
  } catch {
    return isPlain; // a range that runs backwards
  }
}

function filter() {
  const tests = byId("filter").value.toLowerCase().split(/\s+/).map(matcher);
  if (byId("only-failed").checked) tests.push((tensor) => !tensor.ok);
  if (view.narrowing) tests.push(view.narrowing);
  view.matches = tensors.filter((tensor) => tests.every((test) => test(tensor)));
  view.shown = 0;
  body.replaceChildren();
  return showMore();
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

// Shows only what `origin` stands for, a lone tensor opened. The focus goes there, and later back.
function narrow(origin, label, test) {
  Object.assign(view, { origin, narrowing: test });
  Object.assign(byId("narrowed"), { hidden: false, textContent: `${label} ×` });
  byId("filter").value = "";
  byId("only-failed").checked = false;
  const chosen = tensors.filter(test);
  if (chosen.length === 1) opened.add(chosen[0]);
  filter().focus({ preventScroll: true });
  byId("all").scrollIntoView();
}

function widen() {
  view.narrowing = null;
  byId("narrowed").hidden = true;
  filter();
  view.origin.focus();
}

for (const header of headers) {
  header.addEventListener("click", () => {
    const { key } = header.dataset;
    const worstFirst = ["max", "mean", "rmse", "kl"].includes(key) ? -1 : 1;
    view.direction = key === view.key ? -view.direction : worstFirst;
    view.key = key;
    sort();
  });
}

for (const button of document.querySelectorAll("[data-code]")) {
  const { code } = button.dataset;
  button.addEventListener("click", () => narrow(button, code, (tensor) => has(tensor, code)));
}

byId("narrowed").addEventListener("click", widen);
byId("all").addEventListener("keydown", ({ key }) => key === "Escape" && view.narrowing && widen());
byId("filter").addEventListener("input", filter);
byId("only-failed").addEventListener("change", filter);
byId("more").addEventListener("click", () => showMore().focus({ preventScroll: true }));
// After Back, a browser fills the boxes in again without an event, some only once the page shows.
addEventListener("pageshow", ({ persisted }) => persisted || setTimeout(filter));

sort();
for (const card of document.querySelectorAll("[data-rank]")) {
  card.firstElementChild.after(details(tensors[card.dataset.rank]));
}
