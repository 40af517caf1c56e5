// Keeping the data fresh, and showing the page that the address names.
//
// The cluster's state and a page's extra data are fetched apart. So a slow search or an unknown job does not
// hold up the verdict, and every page can be drawn from the last data while the head is down.

import { h, patch } from "./dom.js";
import { verdict } from "./health.js";
import { PAGES } from "./pages.js";
import { clock, empty, hrefOf } from "./parts.js";
import { Refusal, ask, linkTo, moveToOneOf, signIn } from "./session.js";

const REFRESH_MS = 2000;
const TYPING_MS = 250;
const WARN_MS = 3500;
const MOVE_MS = 8000;
const EXTRAS_KEPT = 20;

let cluster = null;
let charts = {};
let receivedAt = 0;
let problem = null;
let isAsking = false;
let isPaused = false;
let isTyping = false;
let hasArrived = false;
let timer, typing;
/** By path: the last `data` or `error`, and when to ask again. */
const extras = new Map();

function currentPlace() {
  const [, wanted, query] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  const name = PAGES.has(wanted) ? wanted : "overview";
  return { name, page: PAGES.get(name), parameters: Object.fromEntries(new URLSearchParams(query)) };
}

function noteProblem(error) {
  problem = error;
  draw();
}

const isHeadSilent = () => problem !== null && !(problem instanceof Refusal);
const moveToAnotherHead = () => moveToOneOf(cluster?.other_dashboards ?? [], isHeadSilent);

async function refresh() {
  if (isAsking) return;
  isAsking = true;
  clearTimeout(timer);
  if (Date.now() - receivedAt > 2 * REFRESH_MS) draw(); // The computer may have been asleep.
  const warning = setTimeout(() => problem || noteProblem(new Error()), WARN_MS);
  const moving = setInterval(moveToAnotherHead, MOVE_MS);
  let hasCharts = true;
  try {
    await signIn();
    hasCharts = Boolean(currentPlace().page.charts);
    const news = await ask(hasCharts ? "cluster?charts=1" : "cluster");
    [cluster, receivedAt, problem] = [news, Date.now(), null];
    if (hasCharts) charts = news.history;
    loadExtra();
  } catch (error) {
    problem = error;
    if (isHeadSilent()) moveToAnotherHead();
  }
  clearTimeout(warning);
  clearInterval(moving);
  isAsking = false;
  // A tab that is out of sight costs the head nothing.
  if (!isPaused && !document.hidden && problem?.status !== 401) {
    timer = setTimeout(refresh, !problem && !hasCharts && currentPlace().page.charts ? 0 : REFRESH_MS);
  }
  draw();
}

function pathOfExtra() {
  const { page, parameters } = currentPlace();
  const [view, query = {}] = (cluster && page.needs?.(parameters, cluster)) || [];
  return view && `${view}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
}

async function loadExtra() {
  const path = pathOfExtra();
  const extra = extras.get(path) ?? { due: 0 };
  if (!path || isTyping || Date.now() < extra.due) return;
  extras.delete(path);
  extras.set(path, extra);
  if (extras.size > EXTRAS_KEPT) extras.delete(extras.keys().next().value);
  const began = Date.now();
  extra.due = Infinity;
  try {
    [extra.data, extra.error] = [await ask(path), null];
  } catch (error) {
    extra.error = error instanceof Refusal ? error.message : "The head is not answering.";
    if (error.status < 500) delete extra.data;
  }
  // A search of long logs is repeated less often, so that it takes little of their machines' time.
  extra.due = Date.now() + Math.min(3 * (Date.now() - began), 4 * REFRESH_MS);
  draw();
}

function banner() {
  const others = isHeadSilent() ? (cluster?.other_dashboards ?? []) : [];
  return h(
    "p.banner",
    { role: "alert" },
    isHeadSilent() ? "The head is not answering." : problem.message,
    cluster && ` What you see is from ${clock(cluster.now)}.`,
    others.map((dashboard) => [" Try ", h("a", { href: linkTo(dashboard) }, dashboard), "."]),
  );
}

function draw() {
  const { name, page, parameters } = currentPlace();
  const [tone, health] = verdict({ cluster, age: Date.now() - receivedAt, hasProblem: Boolean(problem), isPaused });
  const count = problem ? "!" : cluster?.troubles.length;
  document.title = `${count ? `(${count}) ` : ""}${name} · trio-actors`;
  const tab = (each) => h("a", { href: hrefOf(each), "aria-current": each === name && "page" }, each);
  const extra = { ...extras.get(pathOfExtra()), isWaitingForHead: Boolean(problem) };
  const content = cluster
    ? page.show({ ...cluster, history: charts, isHealthy: tone === "ok" }, parameters, extra)
    : !problem && empty("Loading…");
  keepingPlace(() => patch(document.getElementById("app"), h(
    "div",
    h(
      "header",
      h("button.skip", { name: "skip" }, "Skip to the content"),
      h("h1", h("img", { src: "/icon.svg", alt: "" }), "trio-actors"),
      h("nav", [...PAGES.keys()].map(tab)),
      h(
        "div.health",
        h("a.leader.muted", { href: hrefOf("nodes") }, cluster && ["Head ", h("code", cluster.status.head.address)]),
        h(`a.badge.verdict.${tone}`, { href: hrefOf("overview"), "aria-live": "polite" }, health),
        h("button", { name: "pause", "aria-pressed": String(isPaused) }, isPaused ? "Resume" : "Pause"),
      ),
    ),
    problem && banner(),
    h(`main.${problem ? "stale" : "fresh"}`, { "data-key": name, tabindex: -1 }, content),
  )));
  // A link may name one part of a page, which appears only once its data has come.
  const target = !hasArrived && document.querySelector("[data-target]");
  if (target) {
    hasArrived = true;
    target.focus({ preventScroll: true });
    target.scrollIntoView({ block: "nearest" });
  }
}

/** Keep the focus through `change`. A log follows its end, unless it shows a failure or was scrolled up. */
function keepingPlace(change) {
  const focused = document.activeElement;
  const logs = () => [...document.querySelectorAll(".log")];
  const held = logs().filter(
    (log) => log.querySelector(".mark") || log.scrollHeight - log.scrollTop - log.clientHeight > 8,
  );
  change();
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  for (const log of logs().filter((each) => !held.includes(each))) {
    const mark = [...log.querySelectorAll(".mark")].at(-1);
    log.scrollTop = mark ? mark.offsetTop - log.clientHeight / 3 : log.scrollHeight;
  }
}

addEventListener("input", ({ target }) => {
  const { name, parameters } = currentPlace();
  const value = target.type === "checkbox" ? target.checked && "1" : target.value;
  if (value) parameters[target.name] = value;
  else delete parameters[target.name];
  delete parameters.after;
  history.replaceState(null, "", hrefOf(name, parameters));
  clearTimeout(typing);
  isTyping = true;
  typing = setTimeout(() => {
    isTyping = false;
    loadExtra();
    draw();
  }, TYPING_MS);
});
addEventListener("click", ({ target }) => {
  if (target.name === "skip") document.querySelector("main").focus();
  if (target.name !== "pause") return;
  isPaused = !isPaused;
  if (isPaused) clearTimeout(timer);
  else refresh();
  draw();
});
addEventListener("hashchange", () => {
  const isInHeader = Boolean(document.activeElement?.closest("header"));
  // What has been typed belongs to the place that was left.
  for (const input of document.querySelectorAll("input")) input.remove();
  scrollTo(0, 0);
  hasArrived = false;
  refresh();
  loadExtra();
  draw();
  if (!isInHeader && !hasArrived) document.querySelector("main").focus({ preventScroll: true });
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused) refresh();
  draw();
});
refresh();
