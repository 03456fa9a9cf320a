// A card for each worker, in the order of a request's way.

import { bar, byId, count, element, size } from "./dom.js";

const ROLES = { e: "encoder", p: "prefill", d: "decode" };
const REMEMBERED = 60;
let histories = new Map(); // each worker's requests at the last polls

const place = (worker) => [...worker.roles].reduce((sum, role) => sum + "epd".indexOf(role), 0) / worker.roles.length;

export function showWorkers(workers) {
  workers.sort((a, b) => place(a) - place(b) || a.id.localeCompare(b.id, "en", { numeric: true }));
  histories = new Map(workers.map(({ id, requests }) => [id, [...(histories.get(id) ?? []), requests].slice(-REMEMBERED)]));
  const hosts = new Set(workers.map((worker) => worker.host)).size;
  byId("summary").textContent = workers.length ? `${count(workers.length, "worker")} on ${count(hosts, "host")}` : "No worker has joined";
  // A card that someone is copying from stays as it is.
  if (getSelection().isCollapsed || !byId("workers").contains(getSelection().anchorNode)) {
    byId("workers").replaceChildren(...workers.map(card));
  }
}

function card(worker) {
  const { pages_held: held, pages_total: total } = worker;
  const role = ROLES[worker.roles.at(-1)];
  const link = [worker.transport.toUpperCase(), worker.bandwidth && `${size(worker.bandwidth)}/s`].filter(Boolean).join(" at ");
  const facts = {
    Device: [worker.device, worker.host].filter(Boolean).join(" on "),
    Transport: link || "none in use",
    Received: size(worker.bytes_received),
    Leases: String(worker.leases),
  };
  return element(
    "article",
    `card worker ${role}`,
    element(
      "div",
      "row",
      ...[...worker.roles].map((letter) => element("span", `role ${ROLES[letter]}`, ROLES[letter])),
      element("span", `pill ${worker.state === "ready" ? "good" : "bad"}`, worker.state),
    ),
    element("h3", "code", worker.id),
    element("div", "load", element("span", "requests", element("b", "", String(worker.requests)), worker.requests === 1 ? " request" : " requests"), history(worker)),
    element("div", "track", held && bar("", 0, held / total)),
    element("p", "note pages", `${held.toLocaleString("en")} of ${count(total, "page")} held`),
    element("dl", "", ...Object.entries(facts).flatMap(([name, fact]) => [element("dt", "", name), element("dd", "", fact)])),
  );
}

function history(worker) {
  const counts = histories.get(worker.id);
  const most = Math.max(...counts, 2);
  const columns = counts.map((requests) => {
    const column = element("i", "");
    column.style.height = `${(100 * requests) / most}%`;
    return column;
  });
  return Object.assign(element("div", "history", ...columns), { title: "Requests over the last minute" });
}
