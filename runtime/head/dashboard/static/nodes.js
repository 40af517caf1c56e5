// The heads, the nodes, and what is placed on them or waits for them.

import { h } from "./dom.js";
import { stateOf } from "./health.js";
import {
  badge, bytes, duration, empty, logsLink, nodeLink, pairs, resources, section, table, target, text, usages,
} from "./parts.js";

const MOST_VALUES = 100;
const MOST_NAMES = 5;

const listing = (headings, rows, ifEmpty) => (rows.length ? table(headings, rows) : empty(ifEmpty));

function heads({ status: { head }, own_head }) {
  const row = (address, role, note) => [
    address, h("code", address), badge(role),
    text([address === own_head && "It serves this page.", note].filter(Boolean).join(" ")),
  ];
  const leader = row(head.address, "leads", head.store && `Store: ${head.store}`);
  return table(["Head", "Role", "Note"], [leader, ...head.standbys.map((each) => row(each, "stands by"))]);
}

function nodeTable(cluster) {
  const row = (each) => {
    const { state, tone } = stateOf(cluster, "node", each.id, each.state);
    const isDead = each.state === "dead";
    return [
      each.id, isDead ? h("code", each.id) : logsLink(each.id, h("code", each.id)), badge(state, tone),
      h("div", h("code", each.address), each.release && h("div.muted", `release ${each.release}`)),
      !isDead && usages(each), text(pairs(each.labels)), text(each.note),
    ];
  };
  return listing(["Node", "State", "Address", "In use", "Labels", "Note"], cluster.status.nodes.map(row), "No node has joined.");
}

function waiting({ status, shapes }) {
  const who = ({ waiting }) => waiting.slice(0, MOST_NAMES).join(", ") + (waiting.length > MOST_NAMES ? " and others" : "");
  const row = (each, n) => [n, text(who(each)), each.count, text(shapes[n]), badge(each.verdict), text(each.note)];
  return listing(["What waits", "Count", "Needs", "Verdict", "Why"], status.demands.map(row), "Nothing is waiting.");
}

function reservations({ status }) {
  const slot = (each) => (needs, n) =>
    h("div", resources(needs), each.nodes[n] && [" on ", nodeLink(each.nodes[n]), ": ", each.actors[n] ?? h("span.muted", "free")]);
  const row = (each) => [
    each.id, h("code", each.id.slice(0, 6)), badge(each.state), each.placement, h("div.text", each.slots.map(slot(each))),
  ];
  return listing(["Reservation", "State", "Placement", "Slots"], status.reservations.map(row), "There are no reservations.");
}

function sharedValues({ sample }) {
  if (!sample) return empty("The nodes have not answered yet.");
  const row = (each) => [
    each.id, h("code", each.id.slice(0, 12)), bytes(each.size),
    each.owner_node ? h("span", "a worker on ", nodeLink(each.owner_node)) : "a script",
    text(each.nodes.length ? each.nodes.map((id, n) => [n > 0 && ", ", nodeLink(id)]) : "no node yet"),
  ];
  return [
    listing(["Value", "Size", "Shared by", "Copies on"], sample.shared.slice(0, MOST_VALUES).map(row), "No value is shared."),
    sample.shared.length > MOST_VALUES && empty(`These are the largest ${MOST_VALUES} of ${sample.shared.length}.`),
  ];
}

function instances({ status }) {
  const row = (each) => [
    each.instance, text(h("code", each.instance)), each.node_type, badge(each.reason ? "failed" : "launching"),
    `${duration(each.seconds_ago)} ago`, text(each.reason),
  ];
  const rows = [...status.pending_nodes, ...status.failed_nodes].map(row);
  return rows.length > 0 && section("Instances", table(["Instance", "Type", "State", "When", "Why"], rows));
}

export const nodes = (cluster, { show }) => [
  section("Heads", heads(cluster)),
  section("Nodes", nodeTable(cluster)),
  instances(cluster),
  h("section", { "data-key": "waiting", ...target(show === "waiting") }, h("h2", "Waiting for a place"), waiting(cluster)),
  section("Reservations", reservations(cluster)),
  section("Shared values", sharedValues(cluster)),
];
