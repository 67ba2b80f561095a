// Makes the grid one stop for the Tab key, within which the arrows move and Enter chooses.

function runGrid(grid) {
  const stops = [...grid.querySelectorAll("[tabindex]")];
  const rowOf = (cell) => stops.filter((other) => other.parentNode === cell.parentNode);
  const beside = (cell, step) => rowOf(cell)[rowOf(cell).indexOf(cell) + step];
  const below = (cell, step) => {
    const row = grid.rows[cell.parentNode.rowIndex + step];
    const distance = (other) => Math.abs(other.cellIndex - cell.cellIndex);
    return stops.filter((other) => other.parentNode === row).sort((a, b) => distance(a) - distance(b))[0];
  };
  const KEYS = {
    ArrowLeft: (cell) => beside(cell, -1)?.focus(),
    ArrowRight: (cell) => beside(cell, 1)?.focus(),
    ArrowUp: (cell) => below(cell, -1)?.focus(),
    ArrowDown: (cell) => below(cell, 1)?.focus(),
    Home: (cell) => rowOf(cell)[0].focus(),
    End: (cell) => rowOf(cell).at(-1).focus(),
    Enter: narrow,
    " ": narrow,
  };
  let current = stops[0];
  current.tabIndex = 0;
  grid.addEventListener("focusin", ({ target }) => {
    current.tabIndex = -1;
    current = target;
    current.tabIndex = 0;
    // Browsers scroll only to a cell that is wholly hidden, and not from under the sticky names.
    if (target.matches("td:focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
  grid.addEventListener("keydown", (event) => {
    if (!KEYS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    KEYS[event.key](event.target);
  });
  grid.addEventListener("click", ({ target }) => stops.includes(target) && narrow(target));
}

if (byId("overview")) runGrid(byId("overview"));
