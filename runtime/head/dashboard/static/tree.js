// The supervision tree.

import { h } from "./dom.js";
import { stateOf } from "./health.js";
import { badge, contains, empty, field, firstLine, loaded, logsLink, nodeLink, own, toggle, toneOf } from "./parts.js";

const MAX_ROWS = 2000;
const IN_ANY_PROCESS = /^(Registry\(registry\)|Worker\(worker\)|Replica\(replica\)|Console\(console\)|Sharing\(shared\)|\w+\(key-store\)|Router\(\w+\))$/;

const isTroubled = (each) => each.restarts > 0 || each.last_death || ["error", "warning"].includes(each.tone);

/** Adds what a branch's place in the tree says about it. */
function annotate(each, parent, cluster) {
  const isInside = Boolean(parent) && each.pid != null && each.pid === parent.pid;
  const isDaemon = !parent && (each.label === "head" || each.label.startsWith("node "));
  const inDaemon = isDaemon || (isInside && parent.inDaemon);
  const deployment = inDaemon && cluster.status.deployments.find(({ name }) => each.label === `Deployment(${name})`);
  // An actor inside a process writes to the log of the actor, node or head whose process it is.
  const ownLogs = isDaemon ? each.state !== "dead" && (each.node ?? "head") : (each.id ?? (parent && each.label));
  const branch = {
    ...each,
    isInside,
    inDaemon,
    isOurs: !deployment && (isInside ? inDaemon || IN_ANY_PROCESS.test(each.label) : !each.id && !isDaemon),
    logs: deployment ? deployment.name : isInside ? parent.logs : ownLogs,
  };
  // Its replicas are replaced and not restarted, so their deaths show only here.
  const { state, tone, trouble } = deployment
    ? stateOf(cluster, "deployment", deployment.name, deployment.state)
    : stateOf(cluster, "node", isDaemon && each.node, own(cluster.sample?.silent_actors, each.id) ? "not answering" : each.state);
  Object.assign(branch, { state, tone: tone ?? toneOf(state), last_death: trouble?.title ?? each.last_death });
  branch.children = each.children.map((child) => annotate(child, branch, cluster));
  return branch;
}

function prune(branches, isWanted) {
  return branches
    .map((each) => ({ ...each, children: prune(each.children, isWanted) }))
    .filter((each) => each.children.length > 0 || isWanted(each));
}

function treeOf(cluster, { filter, only, all }, branches) {
  const isWanted = (each) =>
    contains(filter, each.label, each.id, each.pid, each.node, each.last_death) &&
    (isTroubled(each) || (!only && (all || !each.isOurs)));
  let room = MAX_ROWS;

  const row = (each) => {
    if (room-- <= 0) return null;
    const cells = [
      h("span.name", each.logs ? logsLink(each.logs, each.label) : each.label),
      h("span", (each.pid || each.id) && badge(each.state, each.tone)),
      h("span.minor.muted", !each.isInside && each.pid),
      h("span.minor", !each.isInside && !each.inDaemon && nodeLink(each.node)),
      h("span.restarts", each.restarts > 0 && `↻ ${each.restarts}`),
      h("span.death", { title: each.last_death }, firstLine(each.last_death)),
    ];
    const key = each.id ?? each.label;
    return each.children.length
      ? h("details", { "data-key": key, open: true }, h("summary.row", cells), h("div.children", each.children.map(row)))
      : h("div.row", { "data-key": key }, cells);
  };

  const rows = prune(branches.map((each) => annotate(each, null, cluster)), isWanted).map(row);
  const headings = [
    h("span.name", "Actor"), ["State", "PID", "Node", "Restarts", "Last trouble"].map((text) => h("span", text)),
  ];
  return [
    rows.length ? h("div.card.tree", h("div.row.headings", headings), rows) : empty("No actor matches."),
    room < 0 && empty(`Only the first ${MAX_ROWS} are shown. Use the filter.`),
  ];
}

export function tree(cluster, parameters, extra) {
  const { filter, only, all } = parameters;
  return [
    h("div.controls", field("filter", filter, "Filter by name, id, pid or node"),
      toggle("only", only, "Only those in trouble"), toggle("all", all, "With the runtime's own")),
    loaded(extra, (branches) => treeOf(cluster, parameters, branches)),
  ];
}
