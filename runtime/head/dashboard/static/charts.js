// A deployment's rate, latency and queue over time.

import { h } from "./dom.js";
import { clock, duration, number } from "./parts.js";

const SHORTEST_SPAN = 120;
const perSecond = (value) => `${number(value)}/s`;

const CHARTS = [
  { title: "Rate", show: perSecond, series: [["rate", "all", "first"], ["error_rate", "failed", "error"]] },
  { title: "Latency", show: duration, series: [["p50", "p50", "first"], ["p99", "p99", "second"]] },
  { title: "Queue", show: number, series: [["ongoing", "at replicas", "first"], ["queued", "waiting", "second"]] },
];

export const charts = (points, now) => h("div.charts", CHARTS.map((each) => chart(each, points, now)));

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value);
}

function chart({ title, show, series }, points, now) {
  const end = points.at(-1)?.time ?? now;
  const span = Math.max(SHORTEST_SPAN, end - (points[0]?.time ?? end));
  const top = roundUp(Math.max(0, ...series.flatMap(([key]) => points.map((point) => point[key] ?? 0))) || 1);
  const x = (point) => (100 - (100 * (end - point.time)) / span).toFixed(2);
  const y = (value) => (100 - (100 * value) / top).toFixed(2);
  const showOf = (point, key) => (point?.[key] == null ? "–" : show(point[key]));

  // A point with no value, such as the latency of no requests, leaves a gap.
  const path = (key) =>
    points
      .map((point, n) =>
        point[key] == null ? "" : `${points[n - 1]?.[key] == null ? "M" : "L"}${x(point)} ${y(point[key])}h0`,
      )
      .join("");
  const hover = (point, n) => {
    const left = n ? x(points[n - 1]) : x(point);
    const text = series.map(([key, name]) => `${name} ${showOf(point, key)}`).join(", ");
    return h("rect", { x: left, width: x(point) - left, height: 100 }, h("title", `${clock(point.time)}: ${text}`));
  };

  return h(
    "figure",
    h(
      "figcaption",
      h("b", title),
      series.map(([key, name, tone]) => h(`span.legend.${tone}`, `${name} `, h("b", showOf(points.at(-1), key)))),
    ),
    h("div.axis", show(top)),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title },
      [0, 50, 100].map((level) => h("line", { x2: 100, y1: level, y2: level })),
      // The second series would hide the first, so it is left out while it is all zeros.
      series.map(([key, , tone], n) =>
        (n === 0 || points.some((point) => point[key])) && h(`path.${tone}`, { d: path(key) })),
      points.map(hover),
    ),
    h("div.axis", h("span", `${duration(span)} ago`), h("span", "now")),
  );
}
