// What the page is made of. Text goes in only as text nodes.

export const part = (id) => document.getElementById(id);
export const number = (value) => value.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

// What the reader has selected stays as it is, until they let go of it.
export function show(id, ...children) {
  const node = part(id), selection = getSelection();
  const selected = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
  node.closest("section")?.classList.toggle("paused", selected);
  if (!selected) node.replaceChildren(...children.filter((child) => child !== null));
}

export function bytes(count) {
  if (count === null) return "no answer";
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function age(seconds) {
  const units = [["days", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit}`;
}

export const more = (count, what) =>
  (count > 0 ? make("p", "faint", `and ${count} more ${what}`) : null);
export const title = (text, aside) => make("div", "title", make("h3", "", text), aside);
export const name = (text) => make("span", "name", text);

// On a narrow screen each cell shows its own heading.
export function table(heads, rows, empty, most = 50) {
  if (!rows.length) return make("span", "faint", empty);
  const line = (tag, cells) => make("tr", "", ...cells.map((content, at) => {
    const cell = make(tag, "", content);
    cell.dataset.head = content === "" ? "" : heads[at];
    return cell;
  }));
  const lines = rows.slice(0, most).map((row) => line("td", row));
  const rest = more(rows.length - most, "rows");
  return make("div", "", make("table", "", line("th", heads), ...lines), rest);
}

export function legend(entries) {
  const keys = entries.map(([kind, text]) => make("span", "", make("i", `key ${kind}`), text));
  return make("div", "legend faint", ...keys);
}
