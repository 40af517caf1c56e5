// The cluster's events.

import { h } from "./dom.js";
import { clock, contains, empty, evidence, field, link, loaded, toggle } from "./parts.js";

const MAX_ROWS = 500;

/** An event with `earlier` ones stands for a run of the same news. */
export function eventList(events, isOpen) {
  const item = (each, n) => {
    const text = h("span.why", each.text, each.earlier > 0 && h("span.muted", ` and ${each.earlier} more like it`));
    const details = () =>
      h("details.detail", { open: isOpen }, h("summary.why", text), h("pre", { tabindex: 0 }, each.detail));
    return h(
      `li.${each.level}`,
      // A run grows at one end and is forgotten at the other, but what came before it stays.
      { "data-key": `after ${events[n - 1]?.number} ${Boolean(isOpen)}` },
      h("time.muted", { title: new Date(each.time * 1000).toLocaleString() }, clock(each.time)),
      h(`span.badge.${each.level}`, { title: each.level }, each.kind),
      h("div", each.detail ? details() : text),
      h("span.aside", evidence(each)),
    );
  };
  return events.length ? h("ul.card.events", events.map(item).toReversed()) : empty("There are no events to show.");
}

export function events(cluster, { filter, only, subject }, extra) {
  const isWanted = (each) =>
    contains(filter, each.kind, each.text) && !(only && each.level === "info") && (subject ?? each.subject) === each.subject;
  const list = (all) => {
    const shown = all.filter(isWanted);
    return [
      eventList(shown.slice(-MAX_ROWS), Boolean(subject)),
      shown.length > MAX_ROWS && empty(`These are the latest ${MAX_ROWS} of ${shown.length}. Use the filter.`),
    ];
  };
  return [
    h("div.controls", field("filter", filter, "Filter"), toggle("only", only, "Only warnings and errors"),
      subject && h("span.why", `Only those about ${subject}. `, link("Show all", "events"))),
    loaded(extra, list),
  ];
}
