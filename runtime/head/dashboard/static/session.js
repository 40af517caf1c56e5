// Signing in, asking the head, and following the cluster to another head.

const GIVE_UP_MS = 30000;

/** The head has answered, and said no. */
export class Refusal extends Error {
  constructor(status, text) {
    super(text.trim());
    this.status = status;
  }
}

async function send(path, secret, method = "GET") {
  const headers = { Authorization: `Bearer ${secret}` };
  const response = await fetch(`/api/${path}`, { method, headers, signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

export const ask = async (path) => (await send(path, localStorage.getItem("key"))).json();

/** Use the ticket or the key in the page's address, if it has one. */
export async function signIn() {
  await acceptKey();
  await redeemTicket();
}

async function acceptKey() {
  const [, key, place] = location.hash.match(/^#key=([\w-]+)(\/.*)$/) ?? [];
  if (!key) return;
  history.replaceState(null, "", `#${place}`);
  // The server checks a key before it looks at the cluster, so only a refusal counts against it.
  const earlier = localStorage.getItem("key");
  localStorage.setItem("key", key);
  await send("events", key).catch((error) => {
    if (error.status === 401 && earlier) localStorage.setItem("key", earlier);
  });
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

export function linkTo(dashboard) {
  return `${dashboard}/#key=${localStorage.getItem("key")}${location.hash.slice(1) || "/overview"}`;
}

/** Go to the first of these dashboards whose icon loads, if that is still wanted by then. */
export function moveToOneOf(dashboards, isWanted) {
  for (const dashboard of dashboards) {
    const icon = new Image();
    icon.onload = () => isWanted() && location.replace(linkTo(dashboard));
    icon.src = `${dashboard}/icon.svg?${Date.now()}`;
  }
}
