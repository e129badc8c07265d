// The curves. The server thins them; zooming asks it again for the chosen steps.

import { byId, el, figure, fill, latestOnly, whole } from "./page.js";

const HEIGHT = 170;
const fetchCharts = latestOnly("charts");
const plots = new Map();
const added = new Set();
let layout, stamp, zoom, lastStep;

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect: { width } } of entries) {
    if (width) target.plot.setSize({ width, height: HEIGHT });
  }
});

export async function refreshCharts(newStamp) {
  if (newStamp !== stamp) {
    await load();
    stamp = newStamp;
  }
}

async function load() {
  const answer = await fetchCharts([...Object.entries(zoom ?? {}), ...[...added].map((name) => ["metric", name])]);
  if (!answer) return;
  const { charts, names, damaged } = answer;
  const banded = (series) => [series.metric, "low" in series];
  const newLayout = JSON.stringify([damaged, charts.map((chart) => chart.series.map(banded))]);
  lastStep = answer.step;
  if (newLayout !== layout) build(charts, damaged);
  layout = newLayout;
  for (const chart of charts) plots.get(chart.section + chart.title).setData(table(chart));
  byId("charts").dataset.step = lastStep;
  byId("chart-tools").hidden = !charts.length;
  fill(byId("add-metric"), el("option", { value: "" }, "Add a chart of any metric…"),
    names.map((name) => el("option", { value: name }, name)));
  byId("unzoom").hidden = !zoom;
  if (zoom) fill(byId("unzoom"), `Steps ${whole(zoom.first)} to ${whole(zoom.last)}: show all`);
}

const table = (chart) => uPlot.join(chart.series.map(({ steps, values, low, high }) =>
  (low ? [steps, values, high, low] : [steps, values])));

function build(charts, damaged) {
  resizer.disconnect();
  for (const plot of plots.values()) plot.destroy();
  plots.clear();
  const holders = new Map(charts.map((chart) => [chart, el("div.plot")]));
  const card = (chart) => el("figure.card",
    el("figcaption", el("h3", chart.title), chart.section === "More"
      ? el("button.link", { onclick: () => added.delete(chart.title) && load() }, "Remove")
      : el("p", { title: chart.help }, chart.help)),
    holders.get(chart));
  const sections = [...new Set(charts.map((chart) => chart.section))];
  byId("charts").replaceChildren(el("div",
    damaged > 0 && el("div.notice.warning", `Damaged lines of metrics.jsonl that are left out: ${damaged}.`),
    sections.map((section) => [
      el("h2.section", section),
      el("div.grid", charts.filter((chart) => chart.section === section).map(card)),
    ])));
  const widths = [...holders.values()].map((holder) => holder.clientWidth);
  for (const [chart, holder] of holders) {
    holder.plot = new uPlot(options(chart, widths.shift()), table(chart), holder);
    holder.plot.over.ondblclick = () => setZoom(undefined);
    plots.set(chart.section + chart.title, holder.plot);
    resizer.observe(holder);
  }
}

/** The value at the pointer, or else the latest. */
function reading(plot, value, index, pointed) {
  return figure(pointed == null ? plot.data[index].findLast((each) => each != null) : value);
}

function options(chart, width) {
  const series = [{ label: "step", value: (_, step) => whole(step ?? zoom?.last ?? lastStep) }];
  const bands = [];
  chart.series.forEach(({ label, low, dots }, index) => {
    const stroke = colour(`series-${index % 6}`);
    const few = (plot, own) => plot.data[own].filter((value) => value != null).length < (dots ? 60 : 3);
    series.push({ label, stroke, width: 1.6, value: reading, points: { show: few, size: 6, fill: stroke } });
    if (low) {
      const edge = { class: "edge", stroke: `${stroke}${dots ? "00" : "80"}`, width: 1, points: { show: false } };
      bands.push({ series: [series.length, series.length + 1], fill: `${stroke}26` });
      series.push({ ...edge, of: series.length - 1, dots }, { ...edge, of: series.length - 1 });
    }
  });
  const axis = {
    stroke: colour("muted"),
    font: `11px ${getComputedStyle(document.body).fontFamily}`,
    grid: { stroke: colour("grid"), width: 1 },
    ticks: { show: false },
  };
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((each) => each * 10 ** power));
  return {
    width, height: HEIGHT, series, bands,
    padding: [14, 28, 0, 0],
    scales: {
      x: { time: false, range: () => (zoom ? [zoom.first, zoom.last] : [0, Math.max(lastStep, 1)]) },
      y: { range: (_, low, high) => (low === 0 && high === 0 ? [0, 1] : uPlot.rangeNum(low, high, 0.1, true)) },
    },
    axes: [
      { ...axis, size: 24, space: 60, incrs: wholeSteps, grid: { show: false }, values: (_, all) => all.map(whole) },
      { ...axis, size: 52, space: 24, values: (_, all) => all.map(tick) },
    ],
    cursor: { sync: { key: "step", setSeries: false }, y: false, drag: { setScale: false, dist: 4 } },
    legend: { markers: { width: 0, fill: (plot, index) => plot.series[index].stroke() } },
    hooks: { setSelect: [zoomToSelection], setSeries: [hideBandToo], draw: [drawLoneIntervals] },
  };
}

function tick(value) {
  const size = Math.abs(value);
  return size >= 1e-3 && size < 1000 ? String(Number(value.toPrecision(5))) : figure(value);
}

/** A band needs two points, and until its end a run may have had only one evaluation. */
function drawLoneIntervals(plot) {
  if (plot.data[0].length !== 1) return;
  const x = plot.valToPos(plot.data[0][0], "x", true);
  plot.series.forEach(({ dots, show, of }, index) => {
    if (!dots || !show) return;
    const [top, bottom] = [index, index + 1].map((edge) => plot.valToPos(plot.data[edge][0], "y", true));
    plot.ctx.save();
    plot.ctx.fillStyle = `${plot.series[of].stroke()}50`;
    plot.ctx.fillRect(x - 2 * uPlot.pxRatio, top, 4 * uPlot.pxRatio, bottom - top);
    plot.ctx.restore();
  });
}

function hideBandToo(plot, index, { show }) {
  plot.series.forEach((series, edge) => {
    if (index != null && series.of === index && show != null) plot.setSeries(edge, { show });
  });
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  if (width < 4) return;
  const first = Math.floor(plot.posToVal(left, "x"));
  const last = Math.max(first + 1, Math.ceil(plot.posToVal(left + width, "x")));
  plot.setSelect({ width: 0, height: 0 }, false);
  setZoom({ first, last });
}

function setZoom(steps) {
  zoom = steps;
  load();
}

byId("unzoom").onclick = () => setZoom(undefined);
byId("add-metric").onchange = ({ target }) => {
  added.add(target.value);
  target.value = "";
  load();
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  layout = stamp = undefined;
};
