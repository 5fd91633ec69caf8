// A question and its reply, as the log shows them.

import { copyButton, element } from "./elements.js";
import { showMarkdown } from "./markdown.js";

export class ExchangeView {
  #frame = 0;

  constructor(exchange, retry) {
    this.exchange = exchange;
    this.summary = element("summary");
    this.trace = element("div", { className: "trace" });
    this.thoughts = element("details", { open: !exchange.answer }, [this.summary, this.trace]);
    this.answer = element("div", { className: "answer" });
    this.status = element("span", { className: "status" });
    this.copy = element("span", {}, [copyButton(() => exchange.answer)]);
    const again = element("button", { type: "button", className: "retry", onclick: retry }, ["Retry"]);
    this.element = element("div", { className: "exchange" }, [
      element("div", { className: "user" }, [exchange.question]),
      this.thoughts,
      this.answer,
      element("div", { className: "foot" }, [this.status, this.copy, again]),
    ]);
    this.show();
  }

  show(growing = false) {
    cancelAnimationFrame(this.#frame);
    const { trace, answer, status } = this.exchange;
    this.thoughts.hidden = !trace;
    if (answer && !this.answer.firstChild) this.thoughts.open = false;
    this.summary.textContent = growing && !answer ? "Thinking…" : "Thoughts";
    if (this.trace.textContent !== trace) this.trace.textContent = trace;
    showMarkdown(this.answer, answer);
    this.status.textContent = growing ? "" : status;
    this.copy.hidden = growing || !answer;
  }

  // However fast the text comes, it is laid out once a frame.
  grow() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.show(true));
  }
}
