// The legend, the table of allocations and the module tree. Names only ever become text nodes.

const PAGE_ROWS = 50;
const COLUMNS = ["bytes", "count", "category", "module", "op", "source", "shape", "id"];
const NUMBERS = new Set(["bytes", "count", "id"]);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(colour) {
  const node = element("span", { className: "swatch" });
  node.style.background = colour;
  return node;
}

function sizeCell(tag, bytes) {
  return element(tag, { className: "number", title: `${bytes.toLocaleString("en")} bytes` }, formatSize(bytes));
}

function showLegend(table, groups, moment) {
  const line = (name, bytes) => element("tr", {}, element("td", {}, ...name), sizeCell("td", bytes));
  const total = groups.reduce((sum, { level }) => sum + level[moment], 0);
  const lines = groups.map(({ name, colour, level }) => line([swatch(colour), name], level[moment]));
  table.replaceChildren(...lines.reverse(), line([element("b", {}, "total")], total));
}

class AllocationTable {
  constructor(table, more) {
    Object.assign(this, { table, more, column: "bytes", direction: -1 });
    more.onclick = () => this.draw(this.limit * 4);
  }

  show(rows, colours) {
    Object.assign(this, { rows, colours });
    this.draw(PAGE_ROWS);
  }

  sortBy(column) {
    this.direction = column === this.column ? -this.direction : NUMBERS.has(column) ? -1 : 1;
    this.column = column;
    this.draw(this.limit);
  }

  draw(limit) {
    const { column, direction, rows } = this;
    this.limit = limit;
    const compare = NUMBERS.has(column) ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    rows.sort((a, b) => direction * compare(a[column], b[column]) || b.bytes - a.bytes);
    this.table.tHead.replaceChildren(element("tr", {}, ...COLUMNS.map((name) => this.heading(name))));
    const lines = rows.slice(0, limit).map((row) => element("tr", {}, ...COLUMNS.map((name) => this.cell(row, name))));
    this.table.tBodies[0].replaceChildren(...lines);
    const rest = rows.slice(limit);
    this.more.hidden = rest.length === 0;
    this.more.textContent = `Show more (${rest.length} rows, ${formatSize(sumOf(rest))})`;
  }

  heading(name) {
    const button = element("button", {}, name === "bytes" ? "size" : name);
    const cell = element("th", { className: NUMBERS.has(name) ? "number" : "", onclick: () => this.sortBy(name) }, button);
    if (name === this.column) cell.setAttribute("aria-sort", this.direction > 0 ? "ascending" : "descending");
    return cell;
  }

  cell(row, name) {
    if (name === "bytes") return sizeCell("td", row.bytes);
    const mark = name === "category" ? [swatch(this.colours.get(row.category))] : [];
    const text = row[name] === "(none)" ? "" : String(row[name]);
    return element("td", { className: NUMBERS.has(name) ? "number" : name }, ...mark, text);
  }
}

function sumOf(rows) {
  return rows.reduce((sum, row) => sum + row.bytes, 0);
}

function showTree(container, rows) {
  const root = { bytes: sumOf(rows), children: new Map() };
  for (const row of rows) {
    let node = root;
    for (const part of row.module.split(".")) {
      if (!node.children.has(part)) node.children.set(part, { bytes: 0, children: new Map() });
      node = node.children.get(part);
      node.bytes += row.bytes;
    }
  }
  const branches = (node) =>
    [...node.children].sort(([, a], [, b]) => b.bytes - a.bytes).map(([name, child]) => branch(name, child));
  const branch = (name, node) => {
    const title = [sizeCell("span", node.bytes), name];
    if (node.children.size === 0) return element("div", { className: "leaf" }, ...title);
    const details = element("details", { open: node.bytes > root.bytes / 3 }, element("summary", {}, ...title));
    // Children are made on first opening, which keeps a large model quick.
    const fill = () => details.childElementCount === 1 && details.append(...branches(node));
    if (details.open) fill();
    details.ontoggle = fill;
    return details;
  };
  container.replaceChildren(element("b", {}, "modules"), ...branches(root));
}
