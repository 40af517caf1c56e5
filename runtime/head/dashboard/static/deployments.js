// Deployments: their traffic as callers saw it, their versions and their replicas.

import { chartNumbers, charts } from "./charts.js";
import { h } from "./dom.js";
import { stateOf } from "./health.js";
import { backlogFacts } from "./keys.js";
import {
  badge, duration, empty, evidence, facts, firstLine, link, logsLink, nodeLink, own, percent, plural, table, target,
  toneOf, whole,
} from "./parts.js";

const PROTOCOLS = { handle: "Handles", http: "HTTP", grpc: "gRPC", websocket: "WebSocket" };
const NO_REQUESTS = { ok: 0, client_errors: 0, server_errors: 0, p50: null, p99: null };

const total = (each) => each.ok + each.client_errors + each.server_errors;
const latency = (seconds) => (seconds === null ? "–" : duration(seconds));
const running = (replicas) => replicas.filter((each) => each.state === "running").length;
const isSilent = (replica, sample) => !replica.is_answering || Boolean(own(sample?.silent_actors, replica.id));

function recentFacts(recent = NO_REQUESTS) {
  const failed = total(recent) ? percent(recent.server_errors / total(recent)) : "–";
  return [
    ["Requests", whole(total(recent))], ["Failed", failed, recent.server_errors > 0 && "error"],
    ["p50", latency(recent.p50)], ["p99", latency(recent.p99)],
  ];
}

/** The current version and the canary, side by side. */
function versions(each, traffic) {
  const side = (role, version, share) => {
    const replicas = plural(running(each.replicas.filter((one) => one.version === version)), "replica");
    return h(
      "div.version",
      { "data-key": role },
      h("div.title", h("b", role), h("code", version), h("span.muted", `${percent(share)} of the traffic, ${replicas}`)),
      facts(recentFacts(own(traffic.last_minute_by_version, version))),
    );
  };
  return h("div.versions",
    side("Current", each.version, 1 - each.canary_share), side("Canary", each.canary_version, each.canary_share));
}

/** With `more`, the card is on the Deployments page, where no list of problems is above it. */
export function deploymentCard(cluster, each, more, isTarget) {
  const { state, tone, trouble } = stateOf(cluster, "deployment", each.name, each.state);
  const traffic = own(cluster.traffic, each.name);
  const load = own(cluster.sample?.loads, each.name);
  // A replica that is not answering cannot say what it has in hand.
  const orMore = load && each.replicas.some((one) => isSilent(one, cluster.sample)) ? " or more" : "";
  const ownLinks = [link("events", "events", { subject: each.name }), logsLink(each.name)];
  return h(
    "article.card",
    { "data-key": each.name, ...target(isTarget) },
    h(
      "div.line",
      h("span.title", h("h3", more ? each.name : link(each.name, "deployments", { name: each.name })), badge(state, tone),
        h("span.muted", `${running(each.replicas)} of ${each.target} replicas`), each.route && h("code", each.route)),
      h("span.aside", each.backlog && link("keys", "keys", { of: each.name }), ownLinks),
    ),
    trouble
      ? more && h(`p.note.why.${tone}`, trouble.why, evidence(trouble))
      : each.note && h(`p.note.${toneOf(each.state)}`, firstLine(each.note)),
    h(
      "div.groups",
      facts(recentFacts(traffic.last_minute), "Last minute"),
      facts([["Queued", whole(load?.queued)], ["At replicas", whole(load?.ongoing) + orMore]], "Now"),
      each.backlog && facts(backlogFacts(each, load), "Keys"),
    ),
    each.canary_version && versions(each, traffic),
    charts(own(cluster.history, each.name) ?? [], cluster.now),
    more,
  );
}

function totals(each, traffic) {
  const row = (key, name, counts, latencies = ["", ""]) =>
    [key, name, ...["ok", "client_errors", "server_errors"].map((field) => whole(counts[field])), ...latencies];
  // Only the protocols have percentiles for the whole time. How long a socket stayed open is not a latency.
  const protocol = ([id, counts]) =>
    row(id, PROTOCOLS[id], counts, id === "websocket" ? undefined : [counts.p50, counts.p99].map(latency));
  const version = ([id, counts]) => row(`version ${id}`, h("span", "Version ", h("code", id), id === each.canary_version && [" ", badge("canary")]), counts);
  return table(["Since the first deploy", "OK", "Client errors", "Server errors", "p50", "p99"], [
    row("all", "All", each.requests),
    ...Object.entries(traffic.by_protocol).map(protocol),
    ...Object.entries(each.requests_by_version).map(version),
  ]);
}

function replicas(each, sample) {
  const row = (one) => [
    one.id, logsLink(one.id, h("code", one.id.slice(0, 6))), badge(isSilent(one, sample) ? "not answering" : one.state),
    h("code", one.version), nodeLink(one.node), one.pid, one.ongoing,
  ];
  return each.replicas.length > 0 && table(["Replica", "State", "Version", "Node", "PID", "Ongoing"], each.replicas.map(row));
}

export function deployments(cluster, { name }) {
  if (!cluster.status.deployments.length) return empty("Nothing is deployed. Try: runtime deploy app.py:Class");
  return cluster.status.deployments.map((each) => {
    const more = [
      h("div.numbers", chartNumbers(own(cluster.history, each.name) ?? []), totals(each, own(cluster.traffic, each.name))),
      replicas(each, cluster.sample),
    ];
    return deploymentCard(cluster, each, more, each.name === name);
  });
}
