// Sends one request, and shows its answers as they stream in.

import { Refusal, stream } from "./api.js";
import { attach, whyLarge } from "./attachment.js";
import { bar, byId, count, element } from "./dom.js";
import { showTimeline } from "./timeline.js";

let model = { takes_chats: true }; // until the server has said
let attached = null; // the promise of a file's data URL and kind
let chosen = null; // that file
let running = null;

const invitation = () => `Choose, drop or paste an image${model.takes_videos ? " or a video" : ""}`;

export function startPlayground(served) {
  model = served;
  byId("picture").hidden = !(model.takes_images && model.takes_chats);
  byId("file-name").textContent = invitation();
  if (model.takes_videos) byId("file").accept += ",video/*,.mkv,.flv,.wmv,.ts,.mts,.m2ts";
  if (byId("picture").hidden) byId("prompt").defaultValue = "Which animal purrs, and does it live indoors?";
}

function choose(file) {
  if (byId("picture").hidden) return;
  chosen = file;
  attached = file && attach(file);
  byId("failure").hidden = true;
  byId("file-name").textContent = file?.name ?? invitation();
  byId("image-options").hidden = !file;
  byId("preview").hidden = true; // until it loads: the server reads formats that a browser does not
  attached?.then(({ url, kind }) => kind === "image_url" && (byId("preview").src = url), showFailure);
  byId("file").value = "";
}

async function input() {
  const text = byId("prompt").value;
  if (!model.takes_chats) return { prompt: text };
  const content = [{ type: "text", text }];
  if (attached) {
    const { url, kind } = await attached;
    content.unshift({ type: kind, [kind]: { url, detail: byId("low").checked ? "low" : "auto" } });
  }
  return { messages: [{ role: "user", content }] };
}

async function requestBody() {
  const width = byId("width").valueAsNumber;
  const body = JSON.stringify({
    ...(await input()),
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
  const file = chosen;
  try {
    const body = await requestBody();
    const began = performance.now();
    for await (const chunk of stream(model.takes_chats ? "v1/chat/completions" : "v1/completions", body, running.signal)) {
      byId("request").textContent = chunk.id.replace(/^\w+-/, "");
      for (const { index, text: piece, delta = { content: piece }, score, finish_reason: finish } of chunk.choices) {
        const { text = "", reasoning = "" } = answers[index] ?? {};
        answers[index] = { text: text + (delta.content ?? ""), reasoning: reasoning + (delta.reasoning ?? ""), score, finish };
      }
      showAnswers(answers);
      if (chunk.usage) showUsage(chunk.usage);
      if (chunk.timings) showTimeline(chunk.timings, (performance.now() - began) / 1000);
    }
  } catch (error) {
    if (error.status === 413 && file) error.message += ` ${whyLarge(file)}`;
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
byId("preview").addEventListener("load", () => (byId("preview").hidden = !attached));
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
