// A card for each slice: its hosts, their devices' memory, and where its time goes.

import { bytes, legend, make, more, percent, show, title } from "./parts.js";

const MAX_HOSTS = 16;
const SPENT = {
  running: "running", client: "waiting for clients", compilation: "compiling", uploads: "uploads",
  transfers: "transfers", repair: "repair", absent: "no workers",
};

function bar(className, ...shares) {
  return make("div", className, ...shares.map(([kind, share]) => {
    const fill = make("div", kind);
    fill.style.width = `${100 * share}%`;
    return fill;
  }));
}

function device({ id, bytes_in_use: used, bytes_capacity: capacity }) {
  const held = used === null ? "no answer" : `${bytes(used)} of ${bytes(capacity)}`;
  const meter = bar("meter", ["running", used ? used / capacity : 0]);
  return make("div", "device faint", `device ${id}: ${held}`, meter);
}

function host(worker) {
  const where = make("span", "faint", `${worker.hostname}, pid ${worker.pid}`);
  const used = make("span", worker.bytes_in_use === null ? "lost" : "", bytes(worker.bytes_in_use));
  return make(
    "div", "host",
    make("div", "title", make("span", "", `host ${worker.host} `, where), used),
    worker.memory?.copies ? make("div", "device faint", `with ${bytes(worker.memory.copies)} of safe copies`) : null,
    worker.slow && make("p", "lost", `Slow, and holds the others up: ${worker.slow.cause}.`),
    make("div", "devices", ...worker.devices.map(device)),
  );
}

function card(slice, workers, window) {
  const shares = Object.entries(slice.time).filter(([, share]) => share >= 0.005);
  const inTrouble = (worker) => Boolean(worker.slow) || worker.bytes_in_use === null;
  const shown = workers.toSorted((a, b) => inTrouble(b) - inTrouble(a)).slice(0, MAX_HOSTS);
  const node = make(
    "div", "card",
    title(`Slice ${slice.index}`, make("span", `badge ${slice.state}`, slice.state)),
    make("p", "", `${percent(slice.useful)} useful in the last ${Math.round(window)} s`),
    bar("meter", ...shares),
    legend(shares.map(([kind, share]) => [kind, `${SPENT[kind]} ${percent(share)}`])),
    ...shown.sort((a, b) => a.host - b.host).map(host),
    more(workers.length - MAX_HOSTS, "hosts"),
    slice.loss && make("p", "lost", `Lost because ${slice.loss}.`),
    slice.waiting_for &&
      make("p", slice.shortage === "ended" ? "lost" : "faint", `Waiting for ${slice.waiting_for}.`),
  );
  node.id = `slice-${slice.index}`;
  return node;
}

export function drawSlices(status, shown) {
  const { clients, published, copies } = status.memory;
  show("memory", `Workers hold ${bytes(clients + published + copies)}: ${bytes(clients)} for clients, ` +
    `${bytes(published)} more for published arrays, and ${bytes(copies)} more for safe copies.`);
  const cards = shown.map((slice) => card(
    slice, status.workers.filter((worker) => worker.slice === slice.index), status.window_seconds));
  show("slices", ...cards, more(status.slices.length - shown.length, "slices"));
}
