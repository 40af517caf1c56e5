// The verdict in the page's header. This file has no state and uses no part of the browser.

const OLD_MS = 6000;

/** Return a tone and a text. "Healthy" needs data that is new and complete, and that shows no problem. */
export function verdict({ cluster, age, hasProblem, isPaused }) {
  if (hasProblem) return ["error", "Not connected"];
  if (isPaused) return ["info", "Paused"];
  if (!cluster || !(age >= 0 && age < OLD_MS)) return ["info", "Checking…"];
  const { length } = cluster.troubles;
  if (!length) return cluster.sample ? ["ok", "Healthy"] : ["info", "Checking…"];
  const tone = cluster.troubles.some((each) => each.level === "error") ? "error" : "warning";
  return [tone, `${length} problem${length === 1 ? "" : "s"}`];
}

/** Return the state to show for a deployment or a node, so that every page agrees with the overview. */
export function stateOf({ troubles }, kind, subject, otherwise) {
  const trouble = troubles.find((each) => each.kind === kind && each.subject === subject && each.state);
  return trouble ? { state: trouble.state, tone: trouble.level, trouble } : { state: otherwise };
}
