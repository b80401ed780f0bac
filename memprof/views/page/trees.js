// What is alive, as a tree of modules and as a flame graph.

const NARROWEST_FLAME = 0.003; // of the width
const NARROWEST_STOP = 0.08; // for the Tab key; widening its parent reaches a narrower bar
const MOST_BRANCHES = 24; // children of one module; the rest are behind a line that expands

// Each node has its whole path as its key, its total bytes, and the bytes that belong to no child.
function treeOf(rows, pathOf) {
  const node = (name, key) => ({ name, key, bytes: 0, own: 0, children: new Map() });
  const root = node("all", "");
  for (const row of rows) {
    let at = root;
    at.bytes += row.bytes;
    for (const name of pathOf(row)) {
      if (!at.children.has(name)) at.children.set(name, node(name, `${at.key}\n${name}`));
      at = at.children.get(name);
      at.bytes += row.bytes;
    }
    at.own += row.bytes;
  }
  return root;
}

function largestFirst(node) {
  return [...node.children.values()].sort((a, b) => b.bytes - a.bytes);
}

function modulePath(row) {
  if (row.module === "(none)") return ["(no module)"];
  const parts = row.module.split(".");
  return parts.map((part, at) => {
    const kind = classOf(parts.slice(0, at + 1).join("."));
    return kind ? `${part} (${kind})` : part;
  });
}

// A bar may be too narrow for the whole of a path.
function functionFirst(frame) {
  return frame.replace(/^(.*\/)?(.*?:-?\d+) in (.*)$/, (_, folder, place, name) => `${name}, ${place}${folder ? ` in ${folder}` : ""}`);
}

class ModuleTree {
  constructor(container) {
    this.container = container;
    this.chosen = new Map(); // whether each branch that has been shown or clicked is open
  }

  show(rows) {
    this.root = treeOf(rows, modulePath);
    this.container.replaceChildren(...this.branches(this.root));
  }

  branches(node) {
    const own = node.own ? [this.leaf("(its own)", node.own)] : [];
    const children = largestFirst(node);
    if (children.length > MOST_BRANCHES + 1 && !node.isRest) {
      const rest = children.splice(MOST_BRANCHES);
      const name = `${rest.length.toLocaleString("en")} more`;
      children.push({ name, key: `${node.key}\n\n`, bytes: sumOf(rest), children: new Map(rest.entries()), isRest: true });
    }
    return [...children.map((child) => this.branch(child)), ...own];
  }

  leaf(name, bytes) {
    const meanings = { "(no module)": DATA.meanings.module["(none)"], "(model)": DATA.meanings.module["(model)"] };
    const title = Object.hasOwn(meanings, name) ? meanings[name] : "";
    return element("div", { className: "leaf", title }, sizeCell("span", bytes), name);
  }

  branch(node) {
    if (node.children.size === 0) return this.leaf(node.name, node.bytes);
    const summary = element("summary", {}, sizeCell("span", node.bytes), node.name);
    const open = this.chosen.get(node.key) ?? (node.bytes > this.root.bytes / 3 && !node.isRest);
    const details = element("details", { open }, summary);
    // Children are made on first opening, which keeps a large model quick.
    const fill = () => details.childElementCount === 1 && details.append(...this.branches(node));
    if (open) {
      this.chosen.set(node.key, true);
      fill();
    }
    summary.onclick = () => {
      this.chosen.set(node.key, !details.open);
      fill();
    };
    return details;
  }
}

class FlameGraph {
  constructor(container) {
    this.container = container;
    this.focus = ""; // the key of the node that fills the width
  }

  show(device, rows, by, colours) {
    const stackPath = (row) => (row.frame >= 0 ? stackOf(device, row.frame).map(functionFirst) : [row.isBrief ? "(left out of this page)" : "(no stack)"]);
    const pathOf = by === "module" ? modulePath : stackPath;
    this.root = treeOf(rows, (row) => [...pathOf(row), row.category]);
    this.colours = colours;
    this.draw();
  }

  draw() {
    const above = [this.root];
    for (const name of this.focus.split("\n").slice(1)) {
      if (!above.at(-1).children.has(name)) break;
      above.push(above.at(-1).children.get(name));
    }
    const widest = above.pop();
    const bars = above.map((node, depth) => this.bar(node, depth, 0, 1));
    const pending = [[widest, above.length, 0]];
    let depths = 0;
    for (const [node, depth, start] of pending) {
      bars.push(this.bar(node, depth, start, node.bytes / (widest.bytes || 1)));
      depths = Math.max(depths, depth + 1);
      let left = start;
      const isWide = ({ bytes }) => bytes >= widest.bytes * NARROWEST_FLAME;
      const children = largestFirst(node);
      const narrow = children.filter((child) => !isWide(child));
      for (const child of [...children.filter(isWide), ...(narrow.length > 1 && !node.isRest ? [this.byCategory(node, narrow)] : [])]) {
        if (isWide(child)) pending.push([child, depth + 1, left]);
        left += child.bytes / widest.bytes;
      }
    }
    this.container.style.setProperty("--depths", depths);
    this.container.replaceChildren(...bars);
  }

  // Bars that are too narrow to see become one, with its categories below it.
  byCategory(parent, nodes) {
    const leaves = [];
    for (const pending = [...nodes]; pending.length; ) {
      const node = pending.pop();
      if (node.children.size) pending.push(...node.children.values());
      else leaves.push(node);
    }
    const { children } = treeOf(leaves, ({ name }) => [name]);
    for (const child of children.values()) child.key = parent.key;
    return { name: `${nodes.length.toLocaleString("en")} small ones`, key: parent.key, bytes: sumOf(nodes), children, isRest: true };
  }

  bar(node, depth, left, width) {
    const share = `${formatSize(node.bytes)}, ${((100 * node.bytes) / (this.root.bytes || 1)).toFixed(1)}%`;
    const bar = element("button", { title: `${node.name}\n${share}`, value: node.key }, `${node.name} · ${formatSize(node.bytes)}`);
    Object.assign(bar.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `calc(${depth} * var(--bar))` });
    bar.tabIndex = width < NARROWEST_STOP ? -1 : 0;
    if (node.children.size === 0) bar.style.boxShadow = `inset 0 -5px ${this.colours.get(node.name)}`;
    bar.onclick = () => {
      this.focus = node.key;
      this.draw();
      [...this.container.children].find(({ value }) => value === node.key).focus();
    };
    return bar;
  }
}
