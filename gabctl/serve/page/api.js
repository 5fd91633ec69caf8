// Calls to the server. Each failure is an Error whose message says what happened and what to do.

const CHECK = "Check that gabctl serve is running, then try again.";

export class Locked extends Error {
  constructor(key) {
    super(key ? "That is not this server's API key." : "This server needs its API key.");
  }
}

async function call(path, key, options) {
  if (/[^!-~]/.test(key)) throw new Locked(key); // no header could carry it
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error(`The server cannot be reached. ${CHECK}`);
  });
  if (response.status === 401) throw new Locked(key);
  if (response.ok) return response;
  const cause = (await response.json().catch(() => null))?.error?.message;
  const status = `${response.status} ${response.statusText}`.trim();
  throw new Error(cause ? `The server says: ${cause}` : `The server, or a proxy before it, answered ${status}. ${CHECK}`);
}

export async function fetchModel(key, signal) {
  const response = await call("v1/models", key, { signal });
  const model = (await response.json().catch(() => null))?.data?.[0];
  if (!model?.defaults) throw new Error(`Another program answered in place of the server. ${CHECK}`);
  return model;
}

// Yields the chunks of a reply, and throws unless they reach their end.
export async function* streamReply(request, key, signal) {
  const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }, whole);
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(`The connection closed before the reply ended. ${CHECK}`);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line.startsWith("data: [DONE]")) return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(`The server says: ${chunk.error.message}`);
      yield chunk;
    }
  }
}
