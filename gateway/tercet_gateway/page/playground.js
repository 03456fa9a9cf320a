// Sends one chat request, and shows its answers as they stream in.

import { Refusal, stream } from "./api.js";
import { bar, byId, count, element } from "./dom.js";
import { showTimeline } from "./timeline.js";

const NO_FILE = byId("file-name").textContent;
let image = null; // the promise of a data URL
let running = null;

export function startPlayground(model) {
  byId("picture").hidden = !model.takes_images;
  if (!model.takes_images) byId("prompt").defaultValue = "Which animal purrs, and does it live indoors?";
}

function choose(file) {
  if (byId("picture").hidden) return;
  image = file && new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(new Refusal(`${file.name} cannot be read.`)),
    });
    reader.readAsDataURL(file);
  });
  byId("file-name").textContent = file?.name ?? NO_FILE;
  byId("image-options").hidden = !file;
  byId("preview").hidden = true; // until it loads: the server reads formats that a browser does not
  image?.then((url) => (byId("preview").src = url), showFailure);
  byId("file").value = "";
}

async function requestBody() {
  const content = [{ type: "text", text: byId("prompt").value }];
  if (image) content.unshift({ type: "image_url", image_url: { url: await image, detail: byId("low").checked ? "low" : "auto" } });
  const width = byId("width").valueAsNumber;
  const body = JSON.stringify({
    messages: [{ role: "user", content }],
    max_tokens: byId("tokens").valueAsNumber,
    temperature: 0,
    ...(width > 1 && { use_beam_search: true, n: width }),
    stream: true,
    stream_options: { include_usage: true },
    return_timings: true,
  });
  const schema = byId("schema").value.trim();
  if (!schema) return body;
  try {
    JSON.parse(schema);
  } catch (error) {
    throw new Refusal(`The schema is not JSON: ${error.message}`);
  }
  // As typed: JavaScript would round its large integers and reorder properties whose names are numbers.
  return `${body.slice(0, -1)},"response_format":{"type":"json_schema","json_schema":{"name":"answer","schema":${schema}}}}`;
}

async function send() {
  if (running) return;
  setRunning(new AbortController());
  for (const id of ["answers", "timeline", "usage", "request"]) byId(id).replaceChildren();
  byId("failure").hidden = true;
  const answers = [];
  try {
    const body = await requestBody();
    const began = performance.now();
    for await (const chunk of stream("v1/chat/completions", body, running.signal)) {
      byId("request").textContent = chunk.id.replace("chatcmpl-", "");
      for (const { index, delta, score, finish_reason: finish } of chunk.choices) {
        const { text = "", reasoning = "" } = answers[index] ?? {};
        answers[index] = { text: text + (delta.content ?? ""), reasoning: reasoning + (delta.reasoning ?? ""), score, finish };
      }
      showAnswers(answers);
      if (chunk.usage) showUsage(chunk.usage);
      if (chunk.timings) showTimeline(chunk.timings, (performance.now() - began) / 1000);
    }
  } catch (error) {
    if (!running.signal.aborted) showFailure(error);
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("answers").ariaBusy = String(Boolean(running));
}

function showAnswers(answers) {
  const items = answers.flatMap(({ text, reasoning, score, finish }, index) => {
    const scored = typeof score === "number";
    return element(
      "li",
      "",
      element("span", "rank", String(index + 1)),
      element(
        "div",
        "",
        reasoning && element("p", "reasoning note", reasoning),
        Object.assign(element("p", "text code", text), { dir: "auto" }),
        finish === "length" && element("span", "pill bad", "cut off at the token limit"),
      ),
      scored && Object.assign(
        element("div", "score decode", score.toFixed(3), element("div", "track", bar("", 0, Math.exp(score - answers[0].score)))),
        { title: "The beam's score: its log-probability over its length" },
      ),
    );
  });
  byId("answers").replaceChildren(...items);
}

function showUsage(usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const prompt = count(usage.prompt_tokens, "prompt token") + (cached ? ` (${cached.toLocaleString("en")} cached)` : "");
  byId("usage").textContent = `${prompt}, ${usage.completion_tokens.toLocaleString("en")} written`;
}

function showFailure(error) {
  byId("failure").textContent = error instanceof Refusal ? error.message : `The request failed: ${error.message}`;
  byId("failure").hidden = false;
}

function takeFile(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  choose(files[0]);
}

byId("file").addEventListener("change", (event) => takeFile(event, event.target));
byId("preview").addEventListener("load", () => (byId("preview").hidden = !image));
byId("remove").addEventListener("click", () => choose(null));
byId("stop").addEventListener("click", () => running.abort());
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("ask").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
addEventListener("drop", (event) => takeFile(event, event.dataTransfer));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
// Text that is copied from an office program comes with a picture of itself.
addEventListener("paste", (event) => {
  const typing = event.target.matches("textarea, input:not([type=file])") && event.clipboardData.types.includes("text/plain");
  if (!typing) takeFile(event, event.clipboardData);
});
