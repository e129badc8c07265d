// One chart, drawn by uPlot. Its legend names the steps that each value belongs to.

import { figure, stepRange, whole } from "./page.js";

const HEIGHT = 170;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((each) => each * 10 ** power));

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect: { width } } of entries) {
    if (width) target.plot.setSize({ width, height: HEIGHT });
  }
});

const table = (chart) => uPlot.join(chart.series.map(({ steps, values, low, high }) =>
  (low ? [steps, values, high, low] : [steps, values])));

/** A series' point at this step, or else its latest; nothing if it has none. */
function point({ steps, values, spans }, step) {
  const index = step == null ? steps.length - 1 : steps.lastIndexOf(step);
  if (index < 0) return undefined;
  return { step: steps[index], value: values[index], steps: stepRange(...(spans?.[index] ?? [steps[index]])) };
}

export class Plot {
  range = { first: 0, last: 1 };
  /** For each of the chart's series, its index among uPlot's, which also has the steps and the bands' edges. */
  lines = [];

  constructor(holder, width, chart, { onZoom, onHide }) {
    Object.assign(this, { holder, chart, onZoom, onHide });
    this.plot = holder.plot = new uPlot(this.options(width), table(chart), holder);
    this.plot.over.ondblclick = () => onZoom(undefined);
    resizer.observe(holder);
  }

  draw(chart, range) {
    Object.assign(this, { chart, range });
    this.plot.setData(table(chart));
  }

  hide(isHidden) {
    this.chart.series.forEach((series, own) => {
      const show = !isHidden(series);
      for (const index of (series.low ? [0, 1, 2] : [0]).map((edge) => this.lines[own] + edge)) {
        if (this.plot.series[index].show !== show) this.plot.setSeries(index, { show }, false);
      }
    });
  }

  destroy() {
    resizer.unobserve(this.holder);
    this.plot.destroy();
  }

  /** The points at the pointer, or else the latest ones, and the steps that head the legend. */
  reading(pointed) {
    const points = this.chart.series.map((series) => point(series, this.plot?.data[0][pointed]));
    return { points, steps: points.filter(Boolean).sort((a, b) => b.step - a.step)[0]?.steps ?? "–" };
  }

  legend(own, pointed) {
    const { points: { [own]: found }, steps } = this.reading(pointed);
    return figure(found?.value) + (found && found.steps !== steps ? ` (step ${found.steps})` : "");
  }

  options(width) {
    const series = [{ label: "step", value: (_plot, _step, _index, pointed) => this.reading(pointed).steps }];
    const bands = [];
    this.chart.series.forEach(({ label, low, dots }, own) => {
      const stroke = colour(`series-${own % 6}`);
      const few = () => this.chart.series[own].steps.length < (dots ? 60 : 3);
      const value = (_plot, _value, _index, pointed) => this.legend(own, pointed);
      this.lines.push(series.length);
      series.push({ label, stroke, width: 1.6, value, points: { show: few, size: 6, fill: stroke } });
      if (low) {
        const edge = { class: "edge", stroke: `${stroke}${dots ? "00" : "80"}`, width: 1, points: { show: false } };
        bands.push({ series: [series.length, series.length + 1], fill: `${stroke}26` });
        series.push({ ...edge }, { ...edge });
      }
    });
    const axis = {
      stroke: colour("muted"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      grid: { stroke: colour("grid"), width: 1 },
      ticks: { show: false },
    };
    return {
      width, height: HEIGHT, series, bands,
      padding: [14, 28, 0, 0],
      scales: {
        x: { time: false, range: () => [this.range.first, this.range.last] },
        y: { range: (_, low, high) => (low === 0 && high === 0 ? [0, 1] : uPlot.rangeNum(low, high, 0.1, true)) },
      },
      axes: [
        { ...axis, size: 24, space: 60, incrs: WHOLE_STEPS, grid: { show: false }, values: (_, all) => all.map(whole) },
        { ...axis, size: 52, space: 24, values: (_, all) => all.map(tick) },
      ],
      cursor: { sync: { key: "step", setSeries: false }, y: false, drag: { setScale: false, dist: 4 } },
      legend: { markers: { width: 0, fill: (plot, index) => plot.series[index].stroke() } },
      hooks: {
        setSelect: [(plot) => this.zoomToSelection(plot)],
        setSeries: [(_, index, { show }) => this.toggled(index, show)],
        draw: [(plot) => this.drawBars(plot)],
      },
    };
  }

  toggled(index, show) {
    const series = this.chart.series[this.lines.indexOf(index)];
    if (series && show != null) this.onHide(series, !show);
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    const first = Math.max(0, Math.floor(plot.posToVal(left, "x")));
    const last = Math.max(first + 1, Math.ceil(plot.posToVal(left + width, "x")));
    plot.setSelect({ width: 0, height: 0 }, false);
    this.onZoom({ first, last });
  }

  /** Across the versions that sampled each evaluation; and up a lone one's interval, as a band needs two. */
  drawBars(plot) {
    const { ctx } = plot;
    const bar = (...ends) => {
      ctx.beginPath();
      for (const [x, y] of ends) ctx.lineTo(plot.valToPos(x, "x", true), plot.valToPos(y, "y", true));
      ctx.stroke();
    };
    ctx.save();
    this.chart.series.forEach(({ dots, steps, values, spans, low, high }, own) => {
      const line = plot.series[this.lines[own]];
      if (!dots || !line.show) return;
      Object.assign(ctx, { strokeStyle: `${line.stroke()}60`, lineWidth: 4 * uPlot.pxRatio });
      spans?.forEach(([since, until], index) => bar(
        [Math.max(since, this.range.first), values[index]], [Math.min(until, this.range.last), values[index]]));
      if (low && steps.length === 1) bar([steps[0], low[0]], [steps[0], high[0]]);
    });
    ctx.restore();
  }
}

function tick(value) {
  const size = Math.abs(value);
  return size >= 1e-3 && size < 1000 ? String(Number(value.toPrecision(5))) : figure(value);
}
