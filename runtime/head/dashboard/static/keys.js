// A keyed deployment's keys, timers and posts.

import { h } from "./dom.js";
import {
  bytes, duration, empty, facts, field, hrefOf, link, loaded, own, section, table, target, text, whole,
} from "./parts.js";

const MOST_COUNTED = 10000;

const keyed = ({ status }) => status.deployments.filter((each) => each.backlog);
export const keyedName = (cluster, of) => of ?? keyed(cluster)[0]?.name;

export function backlogFacts({ backlog }, load) {
  const counted = (count) => `${whole(count)}${count >= MOST_COUNTED ? "+" : ""}`;
  return [
    ["In memory", whole(load?.keys)], ["Timers", counted(backlog.timers)], ["Posts", counted(backlog.posts)],
    ["Overdue", counted(backlog.overdue), backlog.overdue > 0 && "warning"],
    ["Failing", counted(backlog.failing), backlog.failing > 0 && "error"],
  ];
}

function contentsOf(key, { state_bytes, pending, has_more }) {
  const row = (each) => [
    each.id, text(each.timer === null ? "post" : `timer ${each.timer}`), text(h("code", each.method)),
    each.seconds > 0 ? `in ${duration(each.seconds)}` : `${duration(-each.seconds)} ago`, each.attempts, text(each.error),
  ];
  const state = state_bytes === null ? "It has no state." : `Its state takes ${bytes(state_bytes)}.`;
  return h(
    "section",
    { "data-key": `key ${key}`, ...target(true) },
    h("h2", `Key ${key}`),
    h("p", state, !pending.length && " It has no timers and no posts."),
    pending.length > 0 && table(["What", "Method", "Due", "Failures", "Error"], pending.map(row)),
    has_more && empty("It has more timers or posts than these."),
  );
}

export function keys(cluster, parameters, extra) {
  const of = keyedName(cluster, parameters.of);
  if (!of) return empty("No keyed deployment is running. A class with keyed=True has one instance for each key.");
  const { prefix, after, key } = parameters;
  const deployment = keyed(cluster).find((each) => each.name === of);
  const chip = (name, place, isCurrent) =>
    h("a", { href: hrefOf("keys", place), "data-key": name, "aria-current": isCurrent && "true" }, name);
  const list = (found) => [
    found.contents && contentsOf(key, found.contents),
    section(
      "Stored keys",
      found.keys.length
        ? h("p.chips", found.keys.map((each) => chip(each, { of, prefix, after, key: each }, each === key)))
        : empty(prefix ? "No key starts with that." : "No key has a state, a timer or a post."),
      h("p.aside", after && link("First keys", "keys", { of, prefix }),
        found.has_more && link("Next keys", "keys", { of, prefix, after: found.keys.at(-1) })),
    ),
  ];
  return [
    h("p.chips", { "data-key": "deployments" }, keyed(cluster).map(({ name }) => chip(name, { of: name }, name === of))),
    deployment && h("article.card", { "data-key": "backlog" }, h("h3", of),
      deployment.note && h("p.note.why.warning", deployment.note),
      h("div.groups", facts(backlogFacts(deployment, own(cluster.sample?.loads, of))))),
    h("div.controls", { "data-key": "controls" }, field("prefix", prefix, "Only keys that start with…")),
    loaded(extra, list),
  ];
}
