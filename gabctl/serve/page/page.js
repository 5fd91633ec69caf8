// The page's controls, and the course of a reply.

import { fetchModel, Locked, streamReply } from "./api.js";
import { chat, request, store, trainingLine, worthSaving } from "./chat.js";
import { element } from "./elements.js";
import { ExchangeView } from "./exchange.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((one) => [one.id, one]));
const fields = [...ui.settings.querySelectorAll("[name]")];
let running = null; // the AbortController of the reply in progress
let following = true; // whether the log keeps its newest line in view

// Show the state of the chat in the controls, and keep it for a reload.
function update() {
  if (ui.message.value !== chat.draft) ui.message.value = chat.draft;
  ui.send.textContent = running ? "Stop" : "Send";
  ui.log.ariaBusy = Boolean(running);
  ui.save.disabled = !worthSaving().length;
  ui.restore.hidden = !chat.cleared.length;
  if (!store()) ui.notice.textContent ||= "This browser will not keep the chat through a reload. Save it first.";
}

function append(exchange) {
  const view = new ExchangeView(exchange, retry);
  ui.log.append(view.element);
  return view;
}

function replaceChat(exchanges) {
  chat.exchanges = exchanges;
  ui.log.replaceChildren();
  exchanges.forEach(append);
  following = true;
  update();
}

function report(error) {
  ui.notice.textContent = error.message;
  if (error instanceof Locked) {
    ui.unlock.hidden = false;
    ui.key.focus();
  }
}

// This runs before every reply, since the server may have been restarted with another model.
async function connect(signal) {
  const model = await fetchModel(ui.key.value.trim(), signal);
  if (!ui.unlock.hidden) ui.message.focus();
  ui.unlock.hidden = true;
  document.title = ui.model.textContent = model.id;
  for (const field of fields) field.placeholder = model.defaults[field.name] ?? field.placeholder;
  const thinks = chat.think ?? model.defaults.think;
  Object.assign(ui.think, { checked: Boolean(thinks), indeterminate: thinks === null });
  ui.think.parentElement.title = thinks === null ? "The model decides" : "";
  ui.think.parentElement.hidden = model.think === null;
  ui.notice.textContent = model.chat ? "" : "This model has no chat markers. It serves /v1/completions only.";
  return model;
}

async function receive(view, signal) {
  const { exchange } = view;
  const model = await connect(signal);
  const notes = [];
  let finish;
  for await (const chunk of streamReply(request(model.think !== null), ui.key.value.trim(), signal)) {
    const { choices: [choice], usage, dropped_messages: dropped } = chunk;
    exchange.trace += choice?.delta.reasoning_content ?? "";
    exchange.answer += choice?.delta.content ?? "";
    finish ??= choice?.finish_reason;
    if (usage) notes.push(`${usage.completion_tokens} token${usage.completion_tokens === 1 ? "" : "s"}`);
    if (usage) notes.push(`context ${usage.total_tokens}/${model.max_model_len}`);
    if (usage && dropped) notes.push(`the oldest ${dropped} messages no longer fit`);
    view.grow();
  }
  if (exchange.answer === exchange.trace) exchange.trace = ""; // a trace that was never closed is sent again as the answer
  exchange.complete = finish === "stop" && Boolean(exchange.answer);
  exchange.status = [...(finish === "length" ? ["cut short at the limit"] : []), ...notes].join(" · ");
}

// If no reply comes at all, the `replaced` exchange returns, or else the question goes back to an empty box.
async function ask(question, replaced) {
  const { exchanges } = chat; // "New chat" may put them aside meanwhile
  const exchange = { question, trace: "", answer: "", status: "cut off", complete: false };
  exchanges.push(exchange);
  const view = append(exchange);
  view.show(true);
  running = new AbortController();
  following = true;
  ui.notice.textContent = "";
  update();
  try {
    await receive(view, running.signal);
  } catch (error) {
    const stopped = running.signal.aborted;
    const empty = !exchange.trace && !exchange.answer;
    exchange.status = stopped ? "stopped" : empty ? "not answered" : "cut off";
    if (!stopped) report(error);
    if (empty && exchanges === chat.exchanges && (replaced || !(stopped || chat.draft))) {
      if (!replaced) chat.draft = question;
      replaceChat([...exchanges.slice(0, -1), ...(replaced ? [replaced] : [])]);
    }
  }
  running = null;
  view.show();
  update();
}

function showSettings(shown) {
  ui.settings.hidden = !shown;
  ui.toggle.ariaExpanded = shown;
}

function settingsAreValid() {
  if (!ui.settings.checkValidity()) showSettings(true);
  return ui.settings.reportValidity();
}

function retry() {
  if (running || !settingsAreValid()) return;
  const replaced = chat.exchanges.pop();
  ui.log.lastChild.remove();
  ask(replaced.question, replaced);
}

function onSubmit(form, act) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit(ui.composer, () => {
  if (running) return running.abort();
  const question = chat.draft.toWellFormed();
  if (!question.trim() || !settingsAreValid()) return;
  chat.draft = "";
  ask(question);
});
onSubmit(ui.unlock, () => connect().catch(report));
// The first click of two has turned Send into Stop.
ui.send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
ui.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ui.composer.requestSubmit();
});
ui.message.addEventListener("input", () => {
  chat.draft = ui.message.value;
  update();
});

ui.think.addEventListener("change", () => {
  chat.think = ui.think.checked;
  update();
});
ui.toggle.addEventListener("click", () => showSettings(ui.settings.hidden));
ui.settings.addEventListener("input", ({ target }) => {
  chat.settings[target.name] = target.value;
  update();
});
ui.defaults.addEventListener("click", () => {
  Object.assign(chat, { settings: { system: chat.settings.system }, think: null });
  fillSettings();
  update();
  connect().catch(report);
});

ui.save.addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob([trainingLine()], { type: "application/jsonl" }));
  element("a", { href, download: `chat-${new Date().toISOString().slice(0, 19).replaceAll(":", "")}.jsonl` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
ui.reset.addEventListener("click", () => {
  running?.abort();
  if (chat.exchanges.length) chat.cleared = chat.exchanges;
  replaceChat([]);
  ui.message.focus();
});
ui.restore.addEventListener("click", () => replaceChat(chat.cleared.splice(0)));

// Scrolling up lets go of the newest line, and scrolling back to the end takes hold of it again.
let scrolled = 0;
ui.view.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = ui.view;
  following = scrollHeight - scrollTop - clientHeight < 8 || (following && scrollTop >= scrolled);
  scrolled = scrollTop;
});
ui.log.addEventListener("click", ({ target }) => target.matches("summary") && !running && (following = false));
const resized = new ResizeObserver(() => following && (ui.view.scrollTop = ui.view.scrollHeight));
resized.observe(ui.log);
resized.observe(ui.view);

document.addEventListener("visibilitychange", () => {
  if (running) store();
  else if (!document.hidden) connect().catch(report);
});
addEventListener("pagehide", () => running && store());

function fillSettings() {
  for (const field of fields) field.value = chat.settings[field.name] ?? "";
}

fillSettings();
replaceChat(chat.exchanges);
connect().catch(report);
