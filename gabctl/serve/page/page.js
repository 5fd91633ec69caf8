// Text from the user or the model enters the page only as text nodes, so it can never act as HTML.

const [log, message, send, think, notice, unlock, key, composer] =
  ["log", "message", "send", "think", "notice", "unlock", "key", "composer"].map((id) => document.getElementById(id));

let messages = [];
let running = null; // the AbortController of the reply in progress
let context = 0;

function add(parent, tag, className, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key.value}` };
  const response = await fetch(path, { ...options, headers });
  unlock.hidden = response.status !== 401;
  if (response.status === 401) {
    key.focus();
    throw new Error(key.value ? "That is not this server's API key." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event !== "data: [DONE]")) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

class Reply {
  constructor() {
    this.element = add(log, "div", "assistant");
    this.details = add(this.element, "details", "");
    this.details.hidden = true;
    this.summary = add(this.details, "summary", "", "Thinking…");
    this.trace = add(this.details, "div", "trace");
    this.answer = add(this.element, "div", "answer");
    this.status = add(this.element, "div", "status");
  }

  grow({ reasoning_content: thought, content }) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    if (thought && this.details.hidden) Object.assign(this.details, { hidden: false, open: true });
    if (content && !this.answer.firstChild) this.fold();
    if (thought) this.trace.append(thought);
    if (content) this.answer.append(content);
    if (following) log.scrollTop = log.scrollHeight;
  }

  fold() {
    this.details.open = false;
    this.summary.textContent = "Thoughts";
  }

  // A trace that was never closed is the answer.
  finish(notes) {
    this.answer.textContent ||= this.trace.textContent;
    if (this.answer.textContent === this.trace.textContent) this.details.hidden = true;
    this.status.textContent = notes.filter(Boolean).join(" · ");
    const trace = this.details.hidden ? null : this.trace.textContent;
    return { role: "assistant", content: this.answer.textContent, reasoning_content: trace };
  }
}

async function ask(text) {
  const chat = messages; // "New chat" may replace it meanwhile
  const question = { role: "user", content: text };
  const asked = add(log, "div", "user", text);
  const reply = new Reply();
  const notes = [];
  log.scrollTop = log.scrollHeight;
  running = new AbortController();
  send.textContent = "Stop";
  notice.textContent = message.value = "";
  try {
    const body = JSON.stringify({
      messages: [...chat, question],
      stream: true,
      stream_options: { include_usage: true },
      chat_template_kwargs: { enable_thinking: think.checked },
    });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices: [choice], usage, dropped_messages: dropped } of chunks(response)) {
      if (choice) reply.grow(choice.delta);
      if (choice?.finish_reason === "length") notes.push("cut short");
      if (usage) notes.push(`${usage.completion_tokens} tokens`, `context ${usage.total_tokens}/${context}`);
      if (usage && dropped) notes.push(`the oldest ${dropped} messages no longer fit`);
    }
    chat.push(question, reply.finish(notes));
  } catch (error) {
    if (error.name === "AbortError") {
      chat.push(question, reply.finish(["stopped"]));
    } else {
      asked.remove();
      reply.element.remove();
      message.value ||= text;
      notice.textContent = error.message;
    }
  }
  running = null;
  send.textContent = "Send";
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    document.title = document.getElementById("model").textContent = model.id;
    context = model.max_model_len;
    think.checked = Boolean(model.think);
    think.parentElement.hidden = model.think === null;
    notice.textContent = model.chat ? "" : "This model has no chat markers. It serves /v1/completions only.";
    message.focus();
  } catch (error) {
    notice.textContent = error.message;
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if (message.value.trim()) ask(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
});
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
document.getElementById("reset").addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  message.focus();
});
connect();
