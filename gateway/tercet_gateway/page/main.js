// Asks for the key if the server wants one, and then polls the cluster.

import { Refusal, get, key } from "./api.js";
import { showWorkers } from "./cluster.js";
import { byId } from "./dom.js";
import { startPlayground } from "./playground.js";

const POLL_MS = 1000;
let model = null;

function showState(text, kind = "") {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className: `pill ${kind}` });
}

async function refresh() {
  let stale = true;
  try {
    const { workers } = await get("cluster");
    stale = false;
    byId("main").hidden = false;
    byId("forget").hidden = !key.get();
    showWorkers(workers);
    if (!model) {
      [model] = (await get("v1/models")).data;
      byId("model").textContent = model.id;
      startPlayground(model);
    }
    await get("health");
    showState("Ready", "good");
  } catch (error) {
    if (error.status === 401) return askForKey();
    showState(error instanceof Refusal ? "Not ready" : "Cannot reach the gateway", "bad");
    if (stale) byId("summary").textContent = error instanceof Refusal ? "No router answers" : "As last seen";
    byId("main").hidden = false;
  }
  byId("workers").classList.toggle("stale", stale);
}

async function askForKey() {
  byId("refused").hidden = !key.get();
  key.forget();
  byId("main").hidden = byId("forget").hidden = true;
  byId("gate").hidden = false;
  byId("key").focus();
  showState("Locked");
  await new Promise((resolve) => byId("gate").addEventListener("submit", resolve, { once: true }));
  return refresh();
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("key").value = "";
  byId("gate").hidden = true;
});
byId("forget").addEventListener("click", () => {
  key.forget();
  location.reload();
});

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

poll();
