// The profile's numbers. A row is alive from moment `first` up to, but not at, moment `stop`.

const DATA = JSON.parse(document.getElementById("data").textContent);
const MOST_GROUPS = 10;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function unitPower(bytes) {
  let power = 0;
  while (power < UNITS.length - 1 && Math.abs(bytes) >= 1024 ** (power + 1)) power++;
  return power;
}

function formatSize(bytes) {
  const power = unitPower(bytes);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power === 0 ? 0 : value < 10 ? 2 : 1)} ${UNITS[power]}`;
}

function momentsInMs(device) {
  let nanoseconds = 0;
  return device.gaps.map((gap) => (nanoseconds += gap) / 1e6);
}

function textOf(device, column, kind) {
  return device.texts[device.kinds[column][kind]];
}

function aliveAt(device, moment) {
  const { kind, first, stop, bytes, count, id } = device.rows;
  const alive = [];
  for (let row = 0; row < kind.length; row++) {
    if (first[row] > moment || stop[row] <= moment) continue;
    const entry = { bytes: bytes[row], count: count[row], id: id[row] };
    for (const column in device.kinds) entry[column] = textOf(device, column, kind[row]);
    alive.push(entry);
  }
  return alive;
}

// Repeated layers are folded into one group, as `layers.*.mlp`.
function groupName(device, by, kind) {
  const text = textOf(device, by, kind);
  return by === "module" ? text.replace(/(^|[._])\d+(?=\.|$)/g, "$1*") : text;
}

function orderedNames(device, by, names) {
  const { kind, first, stop, bytes } = device.rows;
  const weight = new Map();
  kind.forEach((own, row) => {
    const atPeak = first[row] <= device.peak && device.peak < stop[row] ? 1 : 0;
    const share = atPeak + (stop[row] - first[row]) / device.gaps.length;
    weight.set(names[own], (weight.get(names[own]) ?? 0) + bytes[row] * share);
  });
  const largest = [...weight.keys()].sort((a, b) => weight.get(b) - weight.get(a));
  if (!(by in DATA.colours)) {
    return largest.length > MOST_GROUPS ? [...largest.slice(0, MOST_GROUPS - 1), "(others)"] : largest;
  }
  const known = ["(none)", ...Object.keys(DATA.colours[by])];
  const rank = (name) => (known.includes(name) ? known.indexOf(name) : known.length);
  return largest.sort((a, b) => rank(a) - rank(b));
}

// Each group's name, colour and bytes at every moment, from the bottom of the stack up.
function groupsOf(device, by) {
  const names = device.kinds[by].map((_, kind) => groupName(device, by, kind));
  const fixed = new Map(Object.entries({ ...DATA.colours[by], ...DATA.colours.greys }));
  const spare = by === "category" ? DATA.colours.own : DATA.colours.groups;
  let used = 0;
  const groups = orderedNames(device, by, names).map((name) => ({
    name,
    colour: fixed.get(name) ?? spare[used++ % spare.length],
    level: new Float64Array(device.gaps.length + 1),
  }));
  const byName = new Map(groups.map((group) => [group.name, group]));
  const { kind, first, stop, bytes } = device.rows;
  kind.forEach((own, row) => {
    const { level } = byName.get(names[own]) ?? groups.at(-1);
    level[first[row]] += bytes[row];
    level[stop[row]] -= bytes[row];
  });
  for (const { level } of groups) {
    for (let moment = 1; moment < level.length; moment++) level[moment] += level[moment - 1];
    level[level.length - 1] = level[level.length - 2]; // the last row holds until the end
  }
  return groups;
}
