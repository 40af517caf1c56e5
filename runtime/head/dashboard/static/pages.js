// Each page has `show(cluster, parameters, extra)`, `load` if it needs an extra, and `charts` if it has any.

import { charts } from "./charts.js";
import { h } from "./dom.js";
import {
  ago, badge, clock, contains, detail, duration, empty, field, firstLine, link, logsLink, nodeLink, pairs, plural,
  section, table, toggle, toneOf, usages,
} from "./parts.js";
import { tree } from "./tree.js";

const TROUBLES_UNFOLDED = 8;
const MAX_EVENT_ROWS = 500;

function linksFor({ kind, subject }) {
  if (kind === "job") return link("output", "jobs", { id: subject });
  if (kind === "node") return link("events", "events", { filter: subject });
  return kind === "scaling" ? link("nodes", "nodes") : logsLink(subject);
}

function overview({ status, troubles, jobs, events, history, now }) {
  const tile = (page, title, value, note) =>
    h("a.card.tile", { href: `#/${page}` }, h("span.muted", title), h("b", value), h("span.muted", note));
  const count = (items, state) => items.filter((each) => each.state === state).length;
  const { nodes, deployments, demands } = status;
  const rest = troubles.slice(TROUBLES_UNFOLDED);
  const trouble = (each) =>
    h(
      `li.${each.level}`,
      { "data-key": `${each.kind} ${each.subject}` },
      h("div.line", h("b", each.title), h("span.aside", each.time && ago(each.time, now), linksFor(each))),
      h("div.why", each.why),
      detail(each.detail, each === troubles[0]),
    );
  return [
    section(
      "Needs attention",
      troubles.length
        ? h("ul.card.troubles", troubles.slice(0, TROUBLES_UNFOLDED).map(trouble))
        : h("p.card.fine", "Nothing is failing or stuck, and nothing has died in the last 15 minutes."),
      rest.length > 0 &&
        h("details.detail", h("summary", `${rest.length} more`), h("ul.card.troubles", rest.map(trouble))),
    ),
    h(
      "div.tiles",
      tile("nodes", "Nodes", count(nodes, "alive"), `${status.pending_nodes.length} launching, ${count(nodes, "dead")} gone`),
      tile("deployments", "Deployments ready", `${count(deployments, "ready")} of ${deployments.length}`,
        plural(count(deployments.flatMap((each) => each.replicas), "running"), "replica")),
      tile("jobs", "Jobs running", count(jobs, "running"), `${count(jobs, "pending")} pending, ${count(jobs, "failed")} failed`),
      tile("nodes", "Waiting for a place", demands.reduce((sum, each) => sum + each.count, 0), "actors and tasks"),
      h("div.card.tile.wide", h("span.muted", "Reserved"), usages(status)),
    ),
    deployments.length > 0 && section("Deployments", deployments.map((each) => deployment(each, history, now))),
    section("Latest events", eventList(events), h("p", link("All events", "events"))),
  ];
}

function deployment(each, history, now, ...more) {
  const running = each.replicas.filter((replica) => replica.state === "running").length;
  return h(
    "article.card",
    { "data-key": each.name },
    h(
      "div.line",
      h("span.title", h("h3", each.name), badge(each.state), h("span.muted", `${running} of ${each.target} replicas`),
        each.route && h("code", each.route)),
      h("span.aside", link("events", "events", { filter: each.name }), logsLink(each.name)),
    ),
    each.note && h(`p.note.${toneOf(each.state)}`, firstLine(each.note)),
    charts(Object.hasOwn(history, each.name) ? history[each.name] : [], now),
    more,
  );
}

function deployments({ status, history, now }) {
  const row = (each) => [
    each.id, logsLink(each.id, h("code", each.id.slice(0, 6))), badge(each.state), h("code", each.version),
    nodeLink(each.node), each.pid, each.ongoing,
  ];
  const replicas = (each) =>
    each.replicas.length > 0 && table(["Replica", "State", "Version", "Node", "PID", "Ongoing"], each.replicas.map(row));
  const requests = (each) => {
    const versions = Object.entries(each.requests_by_version).map(([version, counts]) => [
      version, [h("code", version), version === each.canary_version && badge("canary")], counts,
    ]);
    const rows = [...versions, ["(all)", "All", each.requests]].map(([key, name, counts]) => [
      key, name, counts.ok, counts.client_errors, counts.server_errors,
      ...[counts.p50, counts.p99].map((seconds) => seconds !== null && duration(seconds)),
    ]);
    return table(["Requests to", "OK", "Client errors", "Server errors", "p50", "p99"], rows);
  };
  if (!status.deployments.length) return empty("Nothing is deployed. Try: runtime deploy app.py:Class");
  return status.deployments.map((each) => deployment(each, history, now, requests(each), replicas(each)));
}

function nodes({ status, shapes }) {
  const node = (each) => [
    each.id, each.state === "dead" ? h("code", each.id) : logsLink(each.id, h("code", each.id)),
    badge(each.state), h("code", each.address), each.release,
    each.state !== "dead" && usages(each), pairs(each.labels), each.note,
  ];
  const demand = (each, n) => [n, shapes[n], each.count, badge(each.verdict), each.note];
  const instance = (each) => [
    each.instance, h("code", each.instance), each.node_type, badge(each.reason ? "failed" : "launching"),
    `${duration(each.seconds_ago)} ago`, each.reason,
  ];
  const instances = [...status.pending_nodes, ...status.failed_nodes];
  return [
    section("Nodes", table(["Node", "State", "Address", "Release", "Reserved", "Labels", "Note"], status.nodes.map(node))),
    section("Waiting for a place", status.demands.length
      ? table(["Needs", "Count", "Verdict", "Why"], status.demands.map(demand))
      : empty("Nothing is waiting.")),
    instances.length > 0 && section("Instances", table(["Instance", "Type", "State", "When", "Why"], instances.map(instance))),
  ];
}

function jobs({ jobs, now }, { id }, output) {
  const row = (each) => [
    each.id, link(h("code", each.id), "jobs", { id: each.id }), badge(each.state), h("code", each.command.join(" ")),
    ago(each.submitted_at, now), each.started_at && duration((each.ended_at ?? now) - each.started_at),
    `${each.attempt} of ${each.retries + 1}`, each.note,
  ];
  return [
    id && section(`Output of ${id}`, logView([{ lines: output }], id)),
    jobs.length
      ? section("Jobs", table(["Job", "State", "Command", "Submitted", "Ran for", "Attempt", "Note"], jobs.toReversed().map(row)))
      : empty("No job has been submitted. Try: runtime job submit -- python script.py"),
  ];
}

function logView(passages, key, filter) {
  const tone = (line) =>
    /^(--- incarnation|Traceback)|\b(ERROR|CRITICAL)\b|^[\w.]*(Error|Exception)\b/.test(line) ? "error"
    : /\bWARNING\b/.test(line) ? "warning" : "plain";
  const passage = (each) => {
    const lines = each.lines.filter((line) => contains(filter, line));
    return lines.length > 0 && h(
      "div",
      each.label && h("h3", each.label),
      lines.map((line) => h(`div.${tone(line)}`, line || " ")),
    );
  };
  const shown = passages.map(passage).filter(Boolean);
  return shown.length ? h("div.card.log", { "data-key": key, tabindex: 0 }, shown) : empty("There are no lines to show.");
}

function logs({ status }, { of = "head", filter }, { found, passages, unanswered }) {
  const living = status.nodes.filter((each) => each.state !== "dead");
  return [
    h("div.controls", { "data-key": "controls" },
      field("of", of, "Actor, class, id, deployment or node"), field("filter", filter, "Only lines with…")),
    h("p.chips", logsLink("head", "head"), living.slice(0, 8).map((each) => logsLink(each.id, `node ${each.id}`)),
      logsLink("Ingress", "Ingress"), status.deployments.map((each) => logsLink(each.name, each.name))),
    unanswered.length > 0 && h("p.note.warning", `No answer from ${unanswered.join(", ")}.`),
    found ? logView(passages, of, filter) : empty(`No log matches “${of}” on the machines that are in the cluster now.`),
  ];
}

/** An event with `earlier` ones stands for a run of the same news. */
function eventList(events) {
  const item = (each, n) => {
    const text = h("span.why", each.text, each.earlier > 0 && h("span.muted", ` and ${each.earlier} more like it`));
    return h(
      `li.${each.level}`,
      // A run grows at one end and is forgotten at the other, but what came before it stays.
      { "data-key": `after ${events[n - 1]?.number}` },
      h("time.muted", { title: new Date(each.time * 1000).toLocaleString() }, clock(each.time)),
      h(`span.badge.${each.level}`, { title: each.level }, each.kind),
      h("div", each.detail ? h("details.detail", h("summary.why", text), h("pre", each.detail)) : text),
      linksFor(each),
    );
  };
  return events.length ? h("ul.card.events", events.map(item).toReversed()) : empty("There are no events to show.");
}

function events(cluster, { filter, only }, all) {
  const isWanted = (each) => contains(filter, each.kind, each.text) && !(only && each.level === "info");
  const shown = all.filter(isWanted);
  return [
    h("div.controls", field("filter", filter, "Filter"), toggle("only", only, "Only warnings and errors")),
    eventList(shown.slice(-MAX_EVENT_ROWS)),
    shown.length > MAX_EVENT_ROWS && empty(`These are the latest ${MAX_EVENT_ROWS} of ${shown.length}. Use the filter.`),
  ];
}

export const PAGES = new Map([
  ["overview", { show: overview, charts: true }],
  ["actors", { show: tree, load: (ask) => ask("tree") }],
  ["nodes", { show: nodes }],
  ["deployments", { show: deployments, charts: true }],
  ["jobs", { show: jobs, load: (ask, { id }) => id && ask("job_output", { id }) }],
  ["logs", { show: logs, load: (ask, { of = "head" }) => ask("logs", { of }) }],
  ["events", { show: events, load: (ask) => ask("events") }],
]);
