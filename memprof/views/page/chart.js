// The stacked timeline.

const CHART_HEIGHT = 380;
const SNAP_PIXELS = 6; // a peak or a failure is narrower than a pixel, so a nearby click snaps to it
const DRAG_PIXELS = 10; // a shorter drag counts as a click
const LANE_PIXELS = 17;
const MOST_LANES = 3; // of nested scopes
const KEY_STEPS = 200; // arrow-key presses to cross the chart

class Chart {
  constructor(element, device, groups, { showsReserved, onHover, onPick }) {
    Object.assign(this, { device, onPick, times: momentsInMs(device), picked: device.peak });
    const tops = [];
    for (const { level } of groups) tops.push(level.map((size, at) => size + (tops.at(-1)?.[at] ?? 0)));
    this.peakBytes = tops.at(-1)?.[device.peak] ?? 0;
    this.reserved = showsReserved ? device.reserved : [];
    const highest = this.reserved.reduce((most, [, bytes]) => Math.max(most, bytes), this.peakBytes);
    const power = unitPower(highest);
    this.unit = 1024 ** power;
    this.end = Math.max(DATA.duration / 1e6, this.times.at(-1) + 1e-6);
    this.lanes = Math.min(DATA.scopes.reduce((most, [, , , depth]) => Math.max(most, depth + 1), 0), MOST_LANES);
    const style = getComputedStyle(element);
    this.ink = Object.fromEntries(["text", "muted", "line", "panel", "page", "alarm"].map((name) => [name, style.getPropertyValue(`--${name}`)]));

    // The tallest area is painted first, and each lower one over it.
    const paths = uPlot.paths.stepped({ align: 1 });
    const series = groups.map(({ colour }) => ({ fill: colour, stroke: colour, width: 0.5, paths, points: { show: false } }));
    const scaled = tops.map((top) => top.map((size) => size / this.unit));
    const axis = { stroke: this.ink.text, grid: { stroke: this.ink.line, width: 1 }, ticks: { stroke: this.ink.line } };
    const across = DATA.is_simulated || this.times.length === 1
      ? { label: DATA.is_simulated ? DATA.notTime : "One moment only", splits: () => [], size: 8 }
      : { label: `Time (ms)${DATA.unrecorded.length ? ", gaps not to scale" : ""}`, space: 80 };
    const options = {
      width: element.clientWidth,
      height: CHART_HEIGHT + this.lanes * LANE_PIXELS,
      padding: [20 + this.lanes * LANE_PIXELS, 12, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { dist: DRAG_PIXELS } },
      scales: { x: { time: false }, y: { range: [0, ((highest || 1) / this.unit) * 1.15] } },
      axes: [
        { ...axis, ...across, grid: { show: false } },
        { ...axis, label: `${DATA.is_simulated ? "Simulated memory" : "Memory"} (${UNITS[power]})` },
      ],
      series: [{}, ...series.reverse()],
      hooks: {
        draw: [(plot) => this.decorate(plot)],
        setCursor: [(plot) => (plot.cursor.left >= 0 ? onHover(...this.pointedAt(plot, plot.cursor.left)) : onHover(null))],
      },
    };
    this.plot = new uPlot(options, [[...this.times, this.end], ...scaled.reverse()], element);
    this.listen(this.plot.over);
    element.onkeydown = (event) => this.press(event);
  }

  // uPlot swallows a click that moved at all, and resets the zoom on a double click.
  listen(area) {
    let pressedAt = null;
    let before = this.picked;
    area.addEventListener("mousedown", (event) => {
      pressedAt = event.button === 0 ? event.clientX : null;
      if (event.detail < 2) before = this.picked;
    });
    area.addEventListener("mouseup", (event) => {
      const isClick = pressedAt !== null && Math.abs(event.clientX - pressedAt) < DRAG_PIXELS;
      if (isClick && event.detail < 2) this.onPick(...this.pointedAt(this.plot, pressedAt - area.getBoundingClientRect().left));
      pressedAt = null;
    });
    area.addEventListener("dblclick", () => this.onPick(before));
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const { min, max } = this.plot.scales.x;
    const stride = ((max - min) / KEY_STEPS) * (event.shiftKey ? 10 : 1);
    const now = this.times[this.picked];
    const actions = {
      ArrowLeft: () => this.goTo(Math.min(this.lastBy(now - stride), this.picked - 1)),
      ArrowRight: () => this.goTo(Math.max(this.lastBy(now + stride), this.picked + 1)),
      Home: () => this.goTo(0),
      End: () => this.goTo(Infinity),
      p: () => this.goTo(this.device.peak),
      "+": () => this.centre((max - min) / 2),
      "=": () => this.centre((max - min) / 2),
      "-": () => this.centre((max - min) * 2),
      0: () => this.resetZoom(),
    };
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }

  goTo(moment) {
    const { min, max } = this.plot.scales.x;
    this.onPick(Math.max(Math.min(moment, this.times.length - 1), 0));
    if (this.times[this.picked] < min || this.times[this.picked] > max) this.centre(max - min);
  }

  centre(wanted) {
    const span = Math.min(Math.max(wanted, 1e-5), this.end);
    const min = Math.min(Math.max(this.times[this.picked] - span / 2, 0), this.end - span);
    this.plot.setScale("x", { min, max: min + span });
  }

  lastBy(ms) {
    return Math.max(this.times.findLastIndex((time) => time <= ms), 0);
  }

  // The last moment at or before that position, and the exact time, which may be in a later phase.
  pointedAt(plot, left) {
    const distance = (ms) => Math.abs(plot.valToPos(ms, "x") - left);
    const marks = [this.times[this.device.peak], ...this.device.failures.map((time) => time / 1e6)];
    const nearest = marks.reduce((best, ms) => (distance(ms) < distance(best) - 1 ? ms : best));
    const ms = distance(nearest) <= SNAP_PIXELS ? nearest : plot.posToVal(left, "x");
    return [this.lastBy(ms), ms];
  }

  pick(moment) {
    this.picked = moment;
    this.plot.redraw(false);
  }

  resetZoom() {
    this.plot.setScale("x", { min: 0, max: this.end });
  }

  decorate(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left - 4 * devicePixelRatio, 0, bbox.width + 8 * devicePixelRatio, bbox.top + bbox.height);
    ctx.clip();
    const marks = new Marks(plot, this.ink);
    marks.phases();
    marks.gaps();
    marks.scopes(this.lanes);
    marks.steps(this.lanes);
    marks.reserved(this.reserved.map(([time, bytes]) => [time / 1e6, bytes / this.unit]), this.end);
    marks.rule(this.times[this.picked], this.ink.text, 1);
    marks.peak(this.times[this.device.peak], this.peakBytes / this.unit, `peak ${formatSize(this.peakBytes)}`);
    marks.failures(this.device.failures);
    ctx.restore();
  }
}
