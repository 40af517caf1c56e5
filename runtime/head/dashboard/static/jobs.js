// The jobs, and one job's output.

import { h } from "./dom.js";
import { logView } from "./logs.js";
import { ago, badge, duration, empty, firstLine, link, loaded, section, table, target, text } from "./parts.js";

function output(id, job, extra) {
  const lines = (found) => [
    logView([{ lines: found }], id),
    h("p.muted", "This is the end of the output. ", h("code", `runtime job logs ${id}`), " prints all that is kept."),
  ];
  return h(
    "section",
    { "data-key": `output ${id}`, ...target(true) },
    h("h2", `Output of ${id}`),
    job?.note && h(`pre.note.why.${job.state === "succeeded" ? "info" : "error"}`,
      job.state === "succeeded" && "An earlier attempt failed: ", job.note),
    loaded(extra, lines),
  );
}

export function jobs({ jobs, now }, { id }, extra) {
  const row = (each) => [
    each.id, link(h("code", each.id), "jobs", { id: each.id }), badge(each.state), text(h("code", each.command_line)),
    ago(each.submitted_at, now), each.started_at && duration((each.ended_at ?? now) - each.started_at),
    `${each.attempt} of ${each.retries + 1}`, each.state !== "succeeded" && text(firstLine(each.note)),
  ];
  return [
    id && output(id, jobs.find((each) => each.id === id), extra),
    jobs.length
      ? section("Jobs", table(["Job", "State", "Command", "Submitted", "Ran for", "Attempt", "Note"], jobs.toReversed().map(row)))
      : empty("No job has been submitted. Try: runtime job submit -- python script.py"),
  ];
}
