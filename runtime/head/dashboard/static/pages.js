// Each page has `show(cluster, parameters, extra)`. It has `needs` if it fetches an extra, and `charts` if it draws any.

import { deployments } from "./deployments.js";
import { events } from "./events.js";
import { jobs } from "./jobs.js";
import { keyedName, keys } from "./keys.js";
import { logs } from "./logs.js";
import { nodes } from "./nodes.js";
import { overview } from "./overview.js";
import { tree } from "./tree.js";

function keysNeeded({ of, prefix, after, key }, cluster) {
  const name = keyedName(cluster, of);
  return name && ["keys", { of: name, prefix, after, key }];
}

export const PAGES = new Map([
  ["overview", { show: overview, charts: true }],
  ["deployments", { show: deployments, charts: true }],
  ["keys", { show: keys, needs: keysNeeded }],
  ["actors", { show: tree, needs: () => ["tree"] }],
  ["nodes", { show: nodes }],
  ["jobs", { show: jobs, needs: ({ id }) => id && ["job_output", { id }] }],
  ["logs", { show: logs, needs: ({ of = "head", filter, failed, at }) => ["logs", { of, filter, failed, at }] }],
  ["events", { show: events, needs: () => ["events"] }],
]);
