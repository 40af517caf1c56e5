// The small pieces that pages are made of.

import { h } from "./dom.js";

const TONES = {
  ok: ["alive", "running", "ready", "succeeded", "leads", "held"],
  error: ["dead", "degraded", "failed", "infeasible", "provider_failing", "not answering", "error"],
  warning: ["restarting", "draining", "capped", "warning"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "info";
export const badge = (state, tone = toneOf(state)) => h(`span.badge.${tone}`, state.replace("_", " "));
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const firstLine = (text) => (text ?? "").split("\n")[0];
export const contains = (filter, ...texts) => texts.join(" ").toLowerCase().includes((filter ?? "").toLowerCase());
export const empty = (text) => h("p.empty", text);
export const section = (title, ...content) => h("section", { "data-key": title }, h("h2", title), content);

/** Look up a user's name, which may also be that of a property that every object has. */
export const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);

/** The attributes of the part of a page that its address names. It gets the focus. */
export const target = (isTarget) => (isTarget ? { "data-target": true, tabindex: -1 } : {});

/** Show a page's extra data, and say so if it is old or has not come. */
export function loaded({ data, error, isWaitingForHead }, show) {
  if (data === undefined) {
    return empty(error ?? (isWaitingForHead ? "This cannot be fetched until the head answers." : "Loading…"));
  }
  return [error && !isWaitingForHead && h("p.note.warning", `This could not be refreshed. ${error}`), show(data)];
}

export function hrefOf(page, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined));
  return `#/${page}?${query}`.replace(/\?$/, "");
}
export const link = (text, page, parameters) => h("a", { href: hrefOf(page, parameters) }, text);
export const logsLink = (of, text = "logs") => link(text, "logs", { of });
export const evidence = ({ links }) => links.map((each) => link(each.text, each.page, each.parameters));
export const nodeLink = (id) => id && link(h("code", id), "nodes");

export function number(value) {
  return new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" }).format(value);
}

export const whole = (count) => count?.toLocaleString("en") ?? "–";
export const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${+(100 * share).toFixed(1)}%`);

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${+(size / 1024 ** power).toFixed(1)} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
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

export const resources = (needs) =>
  Object.entries(needs).map(([name, value]) => `${name === "memory" ? bytes(value) : number(value)} ${name}`).join(", ");

/** Each fact is a name, a value, and perhaps a tone. */
export const facts = (items, title) =>
  h("div.group", title && h("div.caption", title),
    h("dl.facts", items.map(([name, value, tone]) => h("div", h("dt", name), h(tone ? `dd.${tone}` : "dd", value)))));

/** A table's cell stays on one line unless it is wrapped in this. */
export const text = (content) => content && h("div.text", content);

export const pairs = (object) => Object.entries(object).map((pair) => pair.join("=")).join(", ");

/** Each row is its key and then its cells. On a narrow screen a cell is shown beside its heading. */
export function table(headings, rows) {
  const row = ([key, ...cells]) =>
    h("tr", { "data-key": key }, cells.map((cell, n) => h("td", { "data-heading": headings[n] }, cell)));
  return h("table.card", h("thead", h("tr", headings.map((text) => h("th", { scope: "col" }, text)))), h("tbody", rows.map(row)));
}

export const detail = (text, open) =>
  text && h("details.detail", { open }, h("summary", "Details"), h("pre", { tabindex: 0 }, text));

export const toggle = (name, value, text) =>
  h("label", h("input", { type: "checkbox", name, checked: Boolean(value) }), text);

/** A box whose text becomes the page's parameter `name`. */
export const field = (name, value, placeholder) =>
  h("input", { type: "search", name, value, placeholder, "aria-label": placeholder, autocomplete: "off" });
