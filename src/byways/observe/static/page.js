// Asks the proxy for its status once a second, and draws it. Text goes in only as text nodes.

import { curve, histogram, moment, seconds, timeline } from "./charts.js";
import { age, bytes, legend, make, name, number, part, plural, show, table, title } from "./parts.js";
import { drawRepair, drawResume } from "./recovery.js";
import { drawSlices } from "./slices.js";

const PERIOD_MS = 1000, PATIENCE_MS = 5000, RATE_SECONDS = 60, COPIED_MS = 3000;
const MAX_SLICES = 48;
const LATENCIES = {
  collective: "Programs with collectives",
  program: "Other programs",
  compile: "Compilation",
  host_to_device: "Host to device",
  device_to_host: "Device to host",
  between_slices: "Between slices",
  within_slice: "Within a slice",
};

let token = "", last = null, lastSeen = null, rates = [], copied = 0;

// The page's own address is the proxy's, as this machine reaches it.
function drawConnect({ needs_token: needsToken }) {
  const lines = needsToken
    ? ["export BYWAYS_TOKEN=...", `byways connect --target ${location.host} -- python script.py`]
    : [
      "export JAX_PLATFORMS=proxy",
      `export JAX_BACKEND_TARGET=grpc://${location.host}`,
      "export IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS=true",
    ];
  show("connect", lines.join("\n"));
}

function drawWork({ work, compiler, programs, window_seconds: window }) {
  const rows = work.map((each) => [
    name(each.program ?? "not yet sent"), each.client, each.slices.join(", "),
    each.waiting_for
      ? make("span", "waiting", `waiting for ${each.waiting_for}`) : make("span", "ready", "running"),
    each.seconds === null ? "" : seconds(each.seconds), number(each.queued),
  ]);
  rows.push(...compiler.waiting.map((each) =>
    ["a new program", each.client, "", make("span", "waiting", "compiling"), seconds(each.seconds), ""]));
  const heads = ["Program", "Client", "Slices", "State", "For", "Queued"];
  show("work", table(heads, rows, "No call is under way at this instant."));
  const recent = programs.map((each) => [
    name(each.name), each.left ? make("span", "faint", `${each.address} (left)`) : each.client,
    number(each.calls),
    ...[each.seconds, each.calls && each.seconds / each.calls, each.compile_seconds]
      .map((time) => (time ? seconds(time) : "")),
  ]);
  const columns = ["Program", "Client", "Calls", "Running", "A call", "Compiling"];
  show("programs-title", `Programs in the last ${Math.round(window)} s`);
  show("programs", table(columns, recent, "None has run."));
}

function stateOf({ state, detached_seconds: away, held_back: heldBack }) {
  if (away !== null) return make("span", "waiting", `detached for ${age(away)}`);
  return heldBack && state === "connected" ? "held back" : state;
}

function memoryOf(tree) {
  if (tree.lost) return make("span", "lost", "lost with its slice");
  return tree.state === "ready"
    ? bytes(tree.bytes) : make("span", "waiting", `${bytes(tree.bytes)}, being repaired`);
}

function drawClients({ clients, published }, partial) {
  const people = clients.map((client) => [
    client.number ?? "", make("span", "address", client.address),
    stateOf(client), client.share, number(client.arrays), `${bytes(client.bytes_in_use)}${partial ? " (partial)" : ""}`,
  ]);
  const columns = ["Client", "Address", "State", "Share", "Arrays", "Memory"];
  show("clients", table(columns, people, "No client is connected."));
  const trees = published.map((tree) => [
    name(tree.name), tree.publisher, number(tree.arrays), memoryOf(tree),
  ]);
  part("published-section").hidden = !trees.length;
  show("published", table(["Name", "By", "Arrays", "Memory"], trees));
}

// The mean is exact. Of a quantile, only the bucket is known.
function summarize({ count, seconds: total, median, p99 }, bounds) {
  const bucket = (value) => {
    const at = bounds.findIndex((bound) => value <= bound);
    return at > 0 ? `${seconds(bounds[at - 1])} to ${seconds(bounds[at])}` : `under ${seconds(bounds[0])}`;
  };
  if (count < 2) return count ? `one, of ${seconds(total)}` : "none yet";
  const tail = count < 100 ? "" : ` · p99 ${bucket(p99)}`;
  return `mean ${seconds(total / count)} · median ${bucket(median)}${tail}`;
}

function drawPlots(status) {
  const same = last?.proxy.started === status.proxy.started;
  rates = rates.filter(({ time }) => same && time > status.time - RATE_SECONDS);
  if (same) {
    const value = (status.dispatches - last.dispatches) / (status.time - last.time);
    rates.push({ time: status.time, value });
  }
  const card = (name, aside, summary, plot) =>
    make("div", "card", title(name, make("span", "faint", aside)), make("div", "faint", summary), plot);
  const rate = `${number(Math.round(rates.at(-1)?.value ?? 0))} calls a second`;
  show(
    "plots",
    card("Dispatch", number(status.dispatches), rate, curve("Calls a second", rates, RATE_SECONDS)),
    ...Object.entries(LATENCIES).map(([key, name]) => {
      const latency = status.latencies[key], plot = histogram(name, latency.buckets, status.bounds);
      return card(name, number(latency.count), summarize(latency, status.bounds), plot);
    }),
  );
}

function drawEvents(status, shown) {
  const width = part("timeline").clientWidth - 24;
  const states = [["ready", "ready"], ["waiting", "waiting for workers"], ["lost", "lost"]];
  show("timeline", timeline(status, shown, Math.max(width, 200)), legend(states));
  const rows = status.events.toReversed().map(({ time, event, slice, detail }) =>
    [make("span", "whole", moment(time)), slice, make("span", `whole ${event}`, event), detail]);
  const dropped = status.events_dropped
    ? make("p", "faint", `The proxy has forgotten ${plural(status.events_dropped, "older event")}.`) : null;
  show("events", table(["Time", "Slice", "Event", ""], rows, "None yet.", rows.length), dropped);
}

function setHealth(state, text, trouble) {
  Object.assign(part("health"), { className: `badge ${state}`, textContent: text });
  part("trouble").hidden = !trouble;
  show("trouble", trouble);
  document.title = `Byways: ${text}`;
}

function draw(status) {
  const { slices, proxy, spares } = status;
  const ready = slices.filter((slice) => slice.state === "ready");
  const silent = status.workers.filter((worker) => worker.bytes_in_use === null);
  const slow = status.workers.filter((worker) => worker.slow);
  // In a large cluster, those in trouble are the ones to show.
  const fine = (slice) => slice.state === "ready" && ![...silent, ...slow].some((w) => w.slice === slice.index);
  const shown = slices.toSorted((a, b) => fine(a) - fine(b))
    .slice(0, MAX_SLICES).sort((a, b) => a.index - b.index);
  const worst = ["lost", "waiting"].find((state) => slices.some((slice) => slice.state === state));
  const where = (worker) => `Slice ${worker.slice} host ${worker.host}`;
  const troubles = [
    ...(status.resource_manager.connected ? [] : ["The proxy has lost its resource manager."]),
    ...silent.map((worker) => `${where(worker)} does not answer, so memory totals are partial.`),
    ...slow.map((worker) => `${where(worker)} is slow, and holds the others up.`),
  ];
  const health = `${ready.length} of ${slices.length} slices ready`;
  setHealth(worst ?? (troubles.length ? "waiting" : "ready"), health, troubles.slice(0, 5).join(" "));
  const devices = slices.reduce((sum, slice) => sum + slice.devices, 0);
  show("about", `${plural(devices, `${status.platform} device`)} · ${status.version} · jaxlib ` +
    `${status.jaxlib} · proxy on ${proxy.hostname}${spares.length ? ` · spare workers: ${spares.length}` : ""}`);
  Object.assign(part("cluster"), { hidden: false, className: "" });
  drawSlices(status, shown);
  drawRepair(status);
  drawResume(status);
  drawConnect(status);
  drawWork(status);
  drawClients(status, silent.length > 0);
  drawPlots(status);
  drawEvents(status, shown);
  [last, lastSeen] = [status, Date.now() / 1000];
}

async function ask() {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  try {
    const response = await fetch("status/live", { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    return [response.status, await response.json()];
  } catch {
    return [0, { error: "The proxy does not answer. It has ended, or the tunnel to it has closed." }];
  }
}

async function refresh() {
  const [code, content] = await ask(), locked = code === 401 || code === 403;
  part("login").hidden = !locked;
  if (code === 200) return draw(content);
  part("cluster").className = "stale";
  if (locked) setHealth("waiting", "needs a token", token && "That is not this proxy's token.");
  else setHealth("lost", "no answer", content.error + (lastSeen ? ` Last seen ${moment(lastSeen)}.` : ""));
}

part("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = part("token").value.trim().replace(/[^ -~]/g, "?");
});

part("copy").addEventListener("click", async () => {
  clearTimeout(copied);
  try {
    await navigator.clipboard.writeText(part("connect").textContent);
    part("copy").textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(part("connect"));
    part("copy").textContent = "Not allowed: copy the selection";
  }
  copied = setTimeout(() => { part("copy").textContent = "Copy"; }, COPIED_MS);
});

for (;;) {
  if (!document.hidden) await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
