// The chat as data: kept in the browser, sent to the server, and saved for training.

const STORED = "gabctl-chat-1"; // the number is the version of what is stored

// A tab keeps its own chat through a reload, and a new tab starts from the latest of any.
function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORED) ?? localStorage.getItem(STORED));
  } catch {
    return null; // the browser forbids storage
  }
}

export const chat = {
  exchanges: [], // each has a question, a trace, an answer, a status line, and whether the answer is complete
  cleared: [], // those that "New chat" took away
  draft: "",
  settings: {}, // the form's fields, as typed
  think: null, // null leaves it to the server
  cacheKey: crypto.getRandomValues(new Uint32Array(4)).join("-"),
  ...load(),
};

// Returns whether the browser took it.
export function store() {
  try {
    const text = JSON.stringify(chat);
    sessionStorage.setItem(STORED, text);
    localStorage.setItem(STORED, text);
    return true;
  } catch {
    return false;
  }
}

function messages(exchanges, reply) {
  const { system } = chat.settings;
  const answered = exchanges.filter((exchange) => exchange.answer);
  return [
    ...(system?.trim() ? [{ role: "system", content: system }] : []),
    ...answered.flatMap((one) => [{ role: "user", content: one.question }, { role: "assistant", ...reply(one) }]),
  ];
}

// The request for a reply to the last question.
export function request(canThink) {
  const { system, ...sampling } = chat.settings;
  const reply = ({ answer, trace }) => ({ content: answer, reasoning_content: (canThink && trace) || null });
  return {
    ...Object.fromEntries(Object.entries(sampling).flatMap(([name, value]) => (value ? [[name, Number(value)]] : []))),
    messages: [...messages(chat.exchanges.slice(0, -1), reply), { role: "user", content: chat.exchanges.at(-1).question }],
    chat_template_kwargs: { enable_thinking: canThink ? chat.think : null },
    prompt_cache_key: chat.cacheKey,
  };
}

// The exchanges up to the last complete answer.
export const worthSaving = () => chat.exchanges.slice(0, chat.exchanges.findLastIndex((one) => one.complete) + 1);

// A line as the terminal's /save writes it. An answer that was broken off is context only.
export function trainingLine() {
  const reply = ({ answer, trace, complete }) => ({
    content: trace ? `<think>${trace}</think>${answer}` : answer,
    ...(complete ? {} : { weight: 0 }),
  });
  return `${JSON.stringify({ version: 1, messages: messages(worthSaving(), reply) })}\n`;
}
