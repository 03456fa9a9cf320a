// The gateway's HTTP API. Paths are relative, so the page also works under an ingress's prefix.

export const key = {
  get: () => sessionStorage.getItem("tercet-key"),
  set: (value) => sessionStorage.setItem("tercet-key", value),
  forget: () => sessionStorage.removeItem("tercet-key"),
};

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const headers = { "content-type": "application/json", ...(key.get() && { authorization: `Bearer ${key.get()}` }) };
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new Refusal(body.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(10_000) })).json();
}

/** Yields the chunks of a streamed reply. */
export async function* stream(path, body, signal) {
  const reader = (await call(path, { method: "POST", body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
  throw new Refusal("The connection closed before the answer was complete.");
}
