// The first page: problems, totals, traffic and the latest events.

import { deploymentCard } from "./deployments.js";
import { h } from "./dom.js";
import { eventList } from "./events.js";
import { stateOf } from "./health.js";
import { ago, detail, evidence, link, plural, section, usages } from "./parts.js";

const TROUBLES_UNFOLDED = 8;

function attention({ troubles, now, isHealthy }) {
  if (isHealthy) return h("p.card.fine.ok", "Nothing is failing or stuck, and no process has crashed in the last 15 minutes.");
  if (!troubles.length) return h("p.card.fine.info", "No problem is known, but the data is not up to date.");
  const item = (each) =>
    h(
      `li.${each.level}`,
      { "data-key": `${each.kind} ${each.subject}` },
      h("div.line", h("b", each.title), h("span.aside", each.time && ago(each.time, now), evidence(each))),
      h("div.why", each.why),
      detail(each.detail, each === troubles[0]),
    );
  const rest = troubles.slice(TROUBLES_UNFOLDED);
  return [
    h("ul.card.troubles", troubles.slice(0, TROUBLES_UNFOLDED).map(item)),
    rest.length > 0 && h("details.detail", h("summary", `${rest.length} more`), h("ul.card.troubles", rest.map(item))),
  ];
}

function tiles(cluster) {
  const { status, jobs } = cluster;
  const tile = (page, title, value, ...notes) =>
    h("a.card.tile", { href: `#/${page}` }, h("span.muted", title), h("b", value),
      h("span.muted", notes.filter(Boolean).join(", ")));
  const count = (items, state) => items.filter((each) => each.state === state).length;
  const some = (number, text) => number > 0 && `${number} ${text}`;
  const nodes = status.nodes.map((each) => stateOf(cluster, "node", each.id, each.state));
  const deployments = status.deployments.map((each) => stateOf(cluster, "deployment", each.name, each.state));
  const { standbys } = status.head;
  return h(
    "div.tiles",
    tile("nodes", "Nodes", count(nodes, "alive"),
      ...["set aside", "not answering", "draining"].map((state) => some(count(nodes, state), state)),
      some(status.pending_nodes.length, "launching"), some(count(nodes, "dead"), "gone"),
      standbys.length ? plural(standbys.length, "standby head") : "1 head"),
    tile("deployments", "Deployments ready", `${count(deployments, "ready")} of ${deployments.length}`,
      plural(count(status.deployments.flatMap((each) => each.replicas), "running"), "replica")),
    tile("jobs", "Jobs running", count(jobs, "running"), `${count(jobs, "pending")} pending`, `${count(jobs, "failed")} failed`),
    tile("nodes?show=waiting", "Waiting for a place", status.demands.reduce((sum, each) => sum + each.count, 0), "actors and tasks"),
    h("div.card.tile.wide", h("span.muted", "In use"), usages(status)),
  );
}

export function overview(cluster) {
  const { deployments } = cluster.status;
  return [
    section("Needs attention", attention(cluster)),
    tiles(cluster),
    deployments.length > 0 && section("Deployments", deployments.map((each) => deploymentCard(cluster, each))),
    section("Latest events", eventList(cluster.events), h("p", link("All events", "events"))),
  ];
}
