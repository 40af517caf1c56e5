// A deployment's rate, latency and queue over time.

import { h } from "./dom.js";
import { clock, duration, number, table } from "./parts.js";

const SHORTEST_SPAN = 120;
const MOST_ROWS = 60;
/** A process that does not answer delays the samples of the queue by up to this many seconds. */
const LONGEST_SAMPLE_GAP = 15;
const perSecond = (value) => `${number(value)}/s`;

const CHARTS = [
  { title: "Rate", show: perSecond, series: [["rate", "all", "first"], ["error_rate", "failed", "error"]] },
  { title: "Latency", show: duration, series: [["p50", "p50", "first"], ["p99", "p99", "second"]] },
  {
    title: "Queue", show: number, gap: LONGEST_SAMPLE_GAP,
    series: [["ongoing", "at replicas", "first"], ["queued", "queued", "second"]],
  },
];

const showOf = (show, value) => (value === null ? "–" : show(value));

export const charts = (points, now) => h("div.charts", CHARTS.map((each) => chart(each, points, now)));

/** The same as a table, for a reader who has no pointer to hover with. */
export function chartNumbers(points) {
  const columns = CHARTS.flatMap(({ show, series }) => series.map(([key, name]) => ({ key, name, show })));
  const row = (point) => [point.time, clock(point.time), ...columns.map(({ key, show }) => showOf(show, point[key]))];
  const rows = points.filter((each) => each.rate || each.ongoing || each.queued).slice(-MOST_ROWS).map(row);
  return rows.length > 0 && h("details.detail", h("summary", "The charts' latest numbers"),
    table(["Until", ...columns.map((each) => each.name)], rows.toReversed()));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value);
}

function chart({ title, show, series, gap = 0 }, points, now) {
  const span = Math.max(SHORTEST_SPAN, now - (points[0]?.time ?? now));
  const highest = Math.max(0, ...series.flatMap(([key]) => points.map((point) => point[key] ?? 0)));
  const top = roundUp(highest || 1);
  const x = (time) => Math.max(0, 100 - (100 * (now - time)) / span).toFixed(2);
  const y = (value) => (100 - (100 * value) / top).toFixed(2);

  // A point with no value, such as the latency of no requests, leaves a gap. A lone point is a short dash.
  const path = (key) =>
    points
      .filter((point) => point[key] !== null)
      .map((point, n, known) => {
        const isJoined = n > 0 && point.time - known[n - 1].time <= Math.max(gap, point.seconds + 1);
        const start = isJoined ? "" : `M${x(point.time - point.seconds / 2)} ${y(point[key])}`;
        return `${start}L${x(point.time)} ${y(point[key])}`;
      })
      .join("");
  const hover = (point) => {
    const text = series.map(([key, name]) => `${name} ${showOf(show, point[key])}`).join(", ");
    const left = x(point.time - point.seconds);
    return h("rect", { x: left, width: x(point.time) - left, height: 100 }, h("title", `${clock(point.time)}: ${text}`));
  };

  return h(
    "figure",
    h("figcaption", h("b", title), series.map(([, name, tone]) => h(`span.legend.${tone}`, name))),
    h("div.axis", show(top)),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}, at most ${show(highest)}` },
      [0, 50, 100].map((level) => h("line", { x2: 100, y1: level, y2: level })),
      // The second series would hide the first, so it is left out while it is all zeros.
      series.map(([key, , tone], n) =>
        (n === 0 || points.some((point) => point[key])) && h(`path.${tone}`, { d: path(key) })),
      points.filter((point) => series.some(([key]) => point[key])).map(hover),
    ),
    h("div.axis", h("span", `${duration(span)} ago`), h("span", "now")),
  );
}
