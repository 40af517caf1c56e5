// The small pieces that pages are made of.

import { h } from "./dom.js";

const TONES = {
  ok: ["alive", "running", "ready", "succeeded"],
  error: ["dead", "degraded", "failed", "infeasible", "provider_failing", "not answering", "error"],
  warning: ["restarting", "draining", "capped", "warning"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "info";
export const badge = (state) => h(`span.badge.${toneOf(state)}`, state.replace("_", " "));
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const firstLine = (text) => (text ?? "").split("\n")[0];
export const contains = (filter, ...texts) => texts.join(" ").toLowerCase().includes((filter ?? "").toLowerCase());
export const empty = (text) => h("p.empty", text);
export const section = (title, ...content) => h("section", { "data-key": title }, h("h2", title), content);

export const hrefOf = (page, parameters = {}) => `#/${page}?${new URLSearchParams(parameters)}`.replace(/\?$/, "");
export const link = (text, page, parameters) => h("a", { href: hrefOf(page, parameters) }, text);
export const logsLink = (of, text = "logs") => link(text, "logs", { of });
export const nodeLink = (id) => id && link(h("code", id), "nodes");

export function number(value) {
  return new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" }).format(value);
}

export function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 90) return `${seconds < 10 ? number(seconds) : Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export function ago(time, now) {
  const text = now - time < 1 ? "now" : `${duration(Math.round(now - time))} ago`;
  return h("time", { title: new Date(time * 1000).toLocaleString() }, text);
}

const amount = (name, value) => number(name === "memory" ? value / 2 ** 30 : value);

export function usage(name, used, total) {
  return h(
    "div.usage",
    h("span.muted", name),
    h("progress", { value: used, max: total, "aria-label": name }),
    h("span", `${amount(name, used)} / ${amount(name, total)}${name === "memory" ? " GiB" : ""}`),
  );
}

export const usages = ({ resources, used }) =>
  h("div.usages", Object.entries(resources).map(([name, total]) => usage(name, used[name] ?? 0, total)));

export const pairs = (object) => Object.entries(object).map((pair) => pair.join("=")).join(", ");

/** Each row is its key and then its cells. On a narrow screen a cell is shown beside its heading. */
export function table(headings, rows) {
  const row = ([key, ...cells]) =>
    h("tr", { "data-key": key }, cells.map((cell, n) => h("td", { "data-heading": headings[n] }, cell)));
  return h("table.card", h("thead", h("tr", headings.map((text) => h("th", text)))), h("tbody", rows.map(row)));
}

export const detail = (text, open) =>
  text && h("details.detail", { open }, h("summary", "Details"), h("pre", text));

export const toggle = (name, value, text) =>
  h("label", h("input", { type: "checkbox", name, checked: Boolean(value) }), text);

/** A box whose text becomes the page's parameter `name`. */
export const field = (name, value, placeholder) =>
  h("input", { type: "search", name, value, placeholder, "aria-label": placeholder, autocomplete: "off" });
