// Logs: their ends, the lines around a failure, or the matches of a search.

import { h } from "./dom.js";
import { empty, field, link, loaded, logsLink, plural, whole } from "./parts.js";

const toneOfLine = (line) =>
  /^(--- incarnation|Traceback)|\b(ERROR|CRITICAL)\b|^[\w.]*(Error|Exception)\b/.test(line) ? "error"
  : /\bWARNING\b/.test(line) ? "warning" : "plain";

export function logView(passages, key) {
  const passage = ({ label, lines, mark }) =>
    lines.length > 0 && h(
      "div",
      label && h("h3", label),
      lines.map((line, n) => h(`div.${toneOfLine(line)}${n === mark ? ".mark" : ""}`, line || " ")),
    );
  const shown = passages.map(passage).filter(Boolean);
  return shown.length
    ? h("div.card.log", { "data-key": key, tabindex: 0, role: "region", "aria-label": "Lines" }, shown)
    : empty("There are no lines to show.");
}

/** Say which part of the logs is shown, so that nobody takes a part for the whole. */
function caption({ kind, found, passages, matches, is_cut }, { of, failed, at }) {
  const ends = link("Show the latest lines", "logs", { of });
  if (kind === "failures") return ["The lines around the last traceback or death. ", ends];
  if (kind === "ends") {
    const part = is_cut ? "Only the last 500 lines of the 10 latest logs are shown. The filter searches every log in full." : "";
    return `${at ? "These logs have no traceback. " : ""}${part}`;
  }
  const shown = passages.reduce((sum, each) => sum + each.lines.length, 0);
  const [one, many] = failed ? [`server error of ${failed}`, `server errors of ${failed}`] : ["match", "matches"];
  const what = matches === 1 ? one : many;
  const part = shown < matches ? `The last ${whole(shown)} of ${whole(matches)}` : `${matches > 1 ? "All " : ""}${whole(matches)}`;
  return [`${part} ${what} in ${plural(found, "log")}. `, ends];
}

export function logs({ status }, parameters, extra) {
  const { of = "head", filter } = parameters;
  const living = status.nodes.filter((each) => each.state !== "dead");
  const lines = (answer) => {
    const said = answer.found > 0 && caption(answer, { ...parameters, of });
    return [
      answer.unanswered.length > 0 && h("p.note.warning", `No answer from ${answer.unanswered.join(", ")}.`),
      said && h("p.muted", { "data-key": "caption" }, said),
      answer.found
        ? logView(answer.passages, location.hash)
        : empty(`No log matches “${of}” on the machines that are in the cluster now.`),
    ];
  };
  return [
    h("div.controls", { "data-key": "controls" },
      field("of", of, "Actor, class, id, deployment or node"), field("filter", filter, "Only lines with…")),
    h("p.chips", { "data-key": "chips" }, logsLink("head", "head"),
      living.slice(0, 8).map((each) => logsLink(each.id, `node ${each.id}`)),
      logsLink("Ingress", "Ingress"), status.deployments.map((each) => logsLink(each.name, each.name))),
    loaded(extra, lines),
  ];
}
