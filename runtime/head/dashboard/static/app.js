// Signing in, asking the head for news, and showing the page that the address names.

import { h, patch } from "./dom.js";
import { PAGES } from "./pages.js";
import { clock, empty, hrefOf, plural } from "./parts.js";

const REFRESH_MS = 2000;
const TYPING_MS = 250;
const PATIENCE_MS = 8000;
const GIVE_UP_MS = 30000;

class SignedOut extends Error {}

let cluster = null;
let content = { place: null, nodes: () => empty("Loading…") };
let problem = null;
let paused = false;
let timer, typing;
let round = 0;

async function send(path, secret, method = "GET") {
  const headers = { Authorization: `Bearer ${secret}` };
  const response = await fetch(`/api/${path}`, { method, headers, signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (!response.ok) throw new (response.status === 401 ? SignedOut : Error)(await response.text());
  return response;
}

async function ask(view, parameters = {}) {
  return (await send(`${view}?${new URLSearchParams(parameters)}`, localStorage.getItem("key"))).json();
}

async function acceptKey() {
  const [, key, place] = location.hash.match(/^#key=([\w-]+)(\/.*)$/) ?? [];
  if (!key) return;
  history.replaceState(null, "", `#${place}`);
  // The server checks a key before it looks at the cluster, so only a refusal counts against it.
  const earlier = localStorage.getItem("key");
  localStorage.setItem("key", key);
  await send("events", key).catch((error) => {
    if (error instanceof SignedOut && earlier) localStorage.setItem("key", earlier);
  });
}

function linkTo(dashboard) {
  return `${dashboard}/#key=${localStorage.getItem("key")}${location.hash.slice(1) || "/overview"}`;
}

function moveToAnotherHead() {
  for (const dashboard of cluster?.other_dashboards ?? []) {
    const icon = new Image();
    icon.onload = () => problem && location.replace(linkTo(dashboard));
    icon.src = `${dashboard}/icon.svg?${round}`;
  }
}

async function redeemTicket() {
  const ticket = location.hash.match(/^#ticket=([\w-]+)$/)?.[1];
  if (!ticket) return;
  history.replaceState(null, "", "#/overview");
  try {
    localStorage.setItem("key", await (await send("key", ticket, "POST")).text());
  } catch (error) {
    // A link that is opened twice does no harm to a browser that is signed in already.
    if (!localStorage.getItem("key")) throw error;
  }
}

function currentPlace() {
  const [, name, query] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  return [PAGES.has(name) ? name : "overview", Object.fromEntries(new URLSearchParams(query))];
}

async function refresh() {
  clearTimeout(timer);
  const thisRound = ++round;
  const patience = setTimeout(() => {
    if (thisRound !== round || !cluster?.other_dashboards.length) return;
    problem = new DOMException();
    draw();
    moveToAnotherHead();
  }, PATIENCE_MS);
  try {
    await acceptKey();
    await redeemTicket();
    const [name, parameters] = currentPlace();
    const page = PAGES.get(name);
    if (content.place !== name) content = { place: name, nodes: () => empty("Loading…") };
    draw();
    const [news, extra] = await Promise.all([ask("cluster", page.charts && { charts: 1 }), page.load?.(ask, parameters)]);
    if (thisRound !== round) return;
    [cluster, problem] = [news, null];
    content = { place: name, nodes: () => page.show(news, parameters, extra) };
  } catch (error) {
    if (thisRound !== round) return;
    problem = error;
    if (!isFromHead(problem)) moveToAnotherHead();
  } finally {
    clearTimeout(patience);
  }
  draw();
  // A tab that is out of sight costs the head nothing.
  if (!paused && !document.hidden && !(problem instanceof SignedOut)) timer = setTimeout(refresh, REFRESH_MS);
}

function isFromHead(error) {
  return error instanceof SignedOut || error.constructor === Error;
}

function banner() {
  const isOwn = isFromHead(problem);
  const others = isOwn ? [] : cluster?.other_dashboards ?? [];
  const age = cluster && ` What you see is from ${clock(cluster.now)}.`;
  return h("p.banner", { role: "alert" }, isOwn ? problem.message.trim() : "The head is not answering.", age,
    others.map((dashboard) => [" Try ", h("a", { href: linkTo(dashboard) }, dashboard), "."]));
}

function draw() {
  const [current] = currentPlace();
  const troubles = cluster?.troubles ?? [];
  const [tone, health] = problem ? ["info", "Not connected"]
    : troubles.length ? [troubles[0].level, plural(troubles.length, "problem")] : ["ok", "Healthy"];
  document.title = `${troubles.length ? `(${troubles.length}) ` : ""}trio-actors`;
  const tab = (name) => h("a", { href: hrefOf(name), "aria-current": name === current && "page" }, name);
  const scrolledUp = [...document.querySelectorAll(".log")].filter(
    (log) => log.scrollHeight - log.scrollTop - log.clientHeight > 8,
  );
  patch(document.getElementById("app"), h(
    "div",
    h(
      "header",
      h("h1", h("img", { src: "/icon.svg", alt: "" }), "trio-actors"),
      h("nav", [...PAGES.keys()].map(tab)),
      cluster && h("div.health", h("code.muted", cluster.status.head.address),
        h(`a.badge.${tone}`, { href: hrefOf("overview") }, health),
        h("button", { name: "pause", "aria-pressed": String(paused) }, paused ? "Resume" : "Pause")),
    ),
    problem && banner(),
    h(`main.${problem ? "stale" : "fresh"}`, { "data-key": current }, (cluster || !problem) && content.nodes()),
  ));
  for (const log of document.querySelectorAll(".log")) if (!scrolledUp.includes(log)) log.scrollTop = log.scrollHeight;
}

addEventListener("input", ({ target }) => {
  const [name, parameters] = currentPlace();
  const value = target.type === "checkbox" ? target.checked && "1" : target.value;
  if (value) parameters[target.name] = value;
  else delete parameters[target.name];
  history.replaceState(null, "", hrefOf(name, parameters));
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
});
addEventListener("click", ({ target }) => {
  if (target.name !== "pause") return;
  paused = !paused;
  refresh();
});
addEventListener("hashchange", () => {
  // What has been typed belongs to the place that was left.
  for (const input of document.querySelectorAll("input")) input.remove();
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
refresh();
