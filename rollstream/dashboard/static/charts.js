// The charts, with the zoom, the added metrics and the hidden series that the address names.

import { link, linkWith, query } from "./address.js";
import { byId, el, fill, loader, whole } from "./page.js";
import { Plot } from "./plot.js";

const picker = byId("add-metric");
const dark = matchMedia("(prefers-color-scheme: dark)");
const loadCharts = loader("charts", draw);
let plots = [];
let layout, typed;

const added = () => [...new Set(query().getAll("chart"))];
const seriesName = (chart, { label }) => `${chart.title}/${label}`;

function zoom() {
  const [first, last] = query().get("zoom")?.match(/^(\d{1,9})-(\d{1,9})$/)?.slice(1).map(Number) ?? [];
  return first < last ? { first, last } : undefined;
}

export async function refreshCharts(status) {
  // The metrics change whenever the file may have: the last evaluation amends a step, and a resume cuts steps off.
  await loadCharts([...Object.entries(zoom() ?? {}), ...added().map((name) => ["metric", name])],
    status?.phase, status?.metrics, dark.matches);
  const hidden = query().getAll("hide");
  for (const plot of plots) plot.hide((series) => hidden.includes(seriesName(plot.chart, series)));
}

function draw({ charts: found, names, damaged, step }) {
  const missing = added().filter((name) => !found.some((chart) => chart.section === "More" && chart.title === name));
  const charts = [...found, ...missing.map((title) => ({ section: "More", title, series: [] }))];
  const shapes = charts.map(({ title, series }) => [title, series.map((each) => [each.metric, "low" in each])]);
  const newLayout = JSON.stringify([damaged, dark.matches, shapes]);
  if (newLayout !== layout) build(charts, damaged);
  layout = newLayout;
  const steps = zoom();
  found.forEach((chart, index) => plots[index].draw(chart, steps ?? { first: 0, last: Math.max(step, 1) }));
  byId("charts").dataset.step = step;
  byId("chart-tools").hidden = !found.length;
  fill(picker, el("option", { value: "" }, "Add a chart of any metric…"),
    names.map((name) => el("option", { value: name }, name)));
  byId("unzoom").hidden = !steps;
  if (steps) fill(byId("unzoom"), `Steps ${whole(steps.first)} to ${whole(steps.last)}: show all`);
}

function build(charts, damaged) {
  const scrolled = scrollY;
  for (const plot of plots) plot.destroy();
  const holders = new Map(charts.filter((chart) => chart.series.length).map((chart) => [chart, el("div.plot")]));
  const card = (chart) => el("figure.card",
    el("figcaption", el("h3", chart.title), chart.section === "More"
      ? el("button.link", { onclick: () => location.assign(linkWith("chart", chart.title, false)) }, "Remove")
      : el("p", { title: chart.help }, chart.help)),
    holders.get(chart) ?? el("p.missing", "No step has this metric."));
  const sections = [...new Set(charts.map((chart) => chart.section))];
  byId("charts").replaceChildren(el("div",
    damaged > 0 && el("div.notice.warning", `Damaged lines of metrics.jsonl that are left out: ${damaged}.`),
    sections.map((section) => [
      el("h2.section", section),
      el("div.grid", charts.filter((chart) => chart.section === section).map(card)),
    ])));
  const widths = [...holders.values()].map((holder) => holder.clientWidth);
  plots = [...holders].map(([chart, holder]) => new Plot(holder, widths.shift(), chart, {
    onZoom: setZoom,
    onHide: (series, hidden) => location.assign(linkWith("hide", seriesName(chart, series), hidden)),
  }));
  queueMicrotask(() => scrollTo({ top: scrolled }));  // uPlot takes its height in a microtask
}

const setZoom = (steps) => location.assign(link({ zoom: steps && `${steps.first}-${steps.last}` }));

function addChart() {
  if (picker.value) location.assign(linkWith("chart", picker.value, true));
  picker.value = "";
}

byId("unzoom").onclick = () => setZoom(undefined);
byId("add-chart").onclick = addChart;
// A closed picker changes with every letter or arrow, so from the keyboard it takes Enter or the button.
picker.onchange = () => typed || addChart();
picker.onpointerdown = () => (typed = false);
picker.onkeydown = (event) => {
  typed = true;
  if (event.key === "Enter" && picker.value) {
    event.preventDefault();
    addChart();
  }
};
