// Runs the table of all tensors.

const PAGE = 100; // rows added at a time: the document stays small however many tensors there are
const EXACT = 999;
const WORST = { sqnr: -Infinity, cosine: -Infinity, max: Infinity, mean: Infinity, rmse: Infinity, kl: Infinity };

// What the page calls a tensor, so that the filter finds it by that.
function verdictWords(ok, sqnr, findings) {
  if (ok) return sqnr === null ? ["skipped"] : sqnr === EXACT ? ["passed", "exact"] : ["passed"];
  const isFinite = findings.every(([, code]) => code !== "nonfinite");
  return ["failed", "failures", sqnr === null ? "not compared" : isFinite ? "" : "not finite"];
}

const tensors = JSON.parse(byId("data").textContent).rows.map(
  ([name, kind, depth, ok, sqnr, max, mean, rmse, cosine, kl, rank, shape, about, findings, plot], index) => ({
    index, name, kind, depth, ok, sqnr, max, mean, rmse, cosine, kl, rank, shape, about, findings, plot,
    text: [name, ...findings.flat(), ...verdictWords(ok, sqnr, findings)].join(" ").toLowerCase(),
  }),
);

const view = { key: "rank", direction: 1, origin: null, matches: [], shown: 0 };
const opened = new Set(); // of names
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
    button.ariaExpanded = opened.has(tensor.name);
    if (opened.has(tensor.name)) row.after(detailRow(tensor));
    else if (row.nextSibling?.matches(".opened")) row.nextSibling.remove();
  };
  row.addEventListener("click", ({ target }) => {
    if (target !== button && !getSelection().isCollapsed) return;
    if (!opened.delete(tensor.name)) opened.add(tensor.name);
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
  const choice = view.origin && choiceOf(view.origin);
  if (choice) tests.push((tensor) => isChosen(tensor, choice));
  view.matches = tensors.filter((tensor) => tests.every((test) => test(tensor)));
  view.shown = 0;
  body.replaceChildren();
  return showMore();
}

// The metrics leave out a NaN, so a tensor that has one sorts as the worst by each of them.
function sortValue(tensor, key) {
  return key in WORST && has(tensor, "nonfinite") ? WORST[key] : tensor[key];
}

// What could not be measured goes last in either direction.
function sort() {
  const { key, direction } = view;
  const order = key === "name" ? naturally : (a, b) => (a > b) - (a < b);
  tensors.sort((one, other) => {
    const [a, b] = [sortValue(one, key), sortValue(other, key)];
    return (a === null) - (b === null) || direction * order(a, b) || one.index - other.index;
  });
  for (const header of headers) {
    const state = direction > 0 ? "ascending" : "descending";
    header.ariaSort = header.dataset.key === key ? state : null;
  }
  filter();
}

// What a finding's button or a cell of the grid stands for: any of `code`, `kind` and a run of layers.
const choiceOf = (origin) => ({ ...origin.parentNode.dataset, ...origin.dataset });

function isChosen(tensor, { code, kind, stack, first, last }) {
  const [itsStack, layer] = tensor.depth ?? [];
  return (
    (code === undefined || has(tensor, code)) &&
    (kind === undefined || tensor.kind === kind) &&
    (first === undefined || (itsStack === stack && layer >= first && layer <= last))
  );
}

function setOrigin(origin) {
  view.origin = origin;
  byId("narrowed").hidden = !origin;
  if (!origin) return;
  const { code, kind, stack, first, last } = choiceOf(origin);
  const layers = first && `${stack} layer ${first === last ? first : `${first} to ${last}`}`.trim();
  byId("narrowed").textContent = `${[code, kind, layers].filter(Boolean).join(", ")} ×`;
}

// Shows only what `origin` stands for, a lone tensor opened. The focus goes there, and later back.
function narrow(origin) {
  setOrigin(origin);
  byId("filter").value = "";
  byId("only-failed").checked = false;
  const choice = choiceOf(origin);
  const chosen = tensors.filter((tensor) => isChosen(tensor, choice));
  if (chosen.length === 1) opened.add(chosen[0].name);
  filter().focus({ preventScroll: true });
  byId("all").scrollIntoView();
}

function widen() {
  const { origin } = view;
  setOrigin(null);
  filter();
  origin.focus();
}

// Escape undoes one thing at a time. Browsers differ in whether they would empty the box themselves.
function undo(event) {
  event.preventDefault();
  if (byId("filter").value) {
    byId("filter").value = "";
    filter();
    byId("filter").focus();
  } else if (view.origin) {
    widen();
  }
}

// The page's entry in the history keeps what the reader chose, for Reload and Back.
function save() {
  history.replaceState(
    {
      key: view.key,
      direction: view.direction,
      choice: view.origin && JSON.stringify(choiceOf(view.origin)),
      text: byId("filter").value,
      onlyFailed: byId("only-failed").checked,
      opened: [...opened],
      shown: view.shown,
    },
    "",
  );
}

// The file may have been written anew since, so a column or a cell may be gone.
function restore({ key, direction, choice, text, onlyFailed, opened: names, shown }) {
  if (headers.some((header) => header.dataset.key === key)) Object.assign(view, { key, direction });
  const origins = [...document.querySelectorAll("[data-code], #overview [tabindex]")];
  setOrigin(origins.find((origin) => JSON.stringify(choiceOf(origin)) === choice));
  byId("filter").value = text;
  byId("only-failed").checked = onlyFailed;
  for (const name of names) opened.add(name);
  sort();
  while (view.shown < Math.min(shown, view.matches.length)) showMore();
}

for (const header of headers) {
  header.addEventListener("click", () => {
    const { key } = header.dataset;
    const worstFirst = WORST[key] > 0 ? -1 : 1;
    view.direction = key === view.key ? -view.direction : worstFirst;
    view.key = key;
    sort();
  });
}

for (const button of document.querySelectorAll("[data-code]")) {
  button.addEventListener("click", () => narrow(button));
}

byId("narrowed").addEventListener("click", widen);
byId("all").addEventListener("keydown", (event) => event.key === "Escape" && undo(event));
byId("filter").addEventListener("input", filter);
byId("only-failed").addEventListener("change", filter);
byId("more").addEventListener("click", () => showMore().focus({ preventScroll: true }));
for (const type of ["click", "input", "change"]) addEventListener(type, save);
addEventListener("keydown", ({ key }) => ["Enter", " ", "Escape"].includes(key) && save());

for (const card of document.querySelectorAll("[data-rank]")) {
  card.firstElementChild.after(details(tensors.find(({ rank }) => rank === Number(card.dataset.rank))));
}
if (history.state) restore(history.state);
else sort();
