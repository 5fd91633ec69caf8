// The Markdown that chat models write, as elements. HTML stays text, and an image is a link, so nothing is fetched.

import { copyButton, element } from "./elements.js";

const DEEPEST = 12; // levels of nesting; what lies deeper stays text

// A span's length is bounded, so that marks which never close cost little.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>!.+-])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"\n]*")?\)/,
    /(?<address>https?:\/\/[^\s<>"`*]{0,2000}[\w/])/,
    // Emphasis closes at its own mark, and not at the second star of a pair.
    /(?<![\w*])(?<mark>\*{1,3}|_{1,3}|~~)(?![\s*_])(?<inner>.{1,1000}?)(?<![\s\\])(?!(?<=[^*]\*)\*(?!\*))\k<mark>(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const FENCE = /^(?<indent> *)(?<fence>`{3,}(?!.*`)|~{3,}) *(?<language>\S*)/;
const HEADING = /^ {0,3}(?<level>#{1,6}) +(?<title>.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(?<indent> *)(?:[-*+]|(?<number>\d{1,9})[.)]) +/;

const indentOf = (line) => line.search(/[^ ]|$/);
const outdented = (line, width) => line.slice(Math.min(indentOf(line), width));
const link = (href, children) => element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, children);

function span({ escaped, code, label, target, address, mark, inner }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (target) return link(target, label ? spans(label, depth + 1) : [target]);
  if (address) return link(address, [address]);
  const children = spans(inner, depth + 1);
  if (mark === "~~") return element("del", {}, children);
  if (mark.length === 1) return element("em", {}, children);
  return element("strong", {}, mark.length === 2 ? children : [element("em", {}, children)]);
}

function spans(text, depth) {
  const found = [];
  let at = 0;
  for (const match of depth < DEEPEST ? text.matchAll(SPAN) : []) {
    found.push(text.slice(at, match.index), span(match.groups, depth));
    at = match.index + match[0].length;
  }
  return [...found, text.slice(at)];
}

const cells = (row) => row.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
const isDivider = (row) => row?.includes("|") && cells(row).every((cell) => /^:?-+:?$/.test(cell));

class Blocks {
  constructor(lines, depth) {
    Object.assign(this, { lines, depth, at: 0 });
  }

  get line() {
    return this.lines[this.at];
  }

  take(belongs) {
    const start = this.at;
    while (this.at < this.lines.length && belongs(this.line)) this.at++;
    return this.lines.slice(start, this.at);
  }

  all() {
    const found = [];
    while (this.at < this.lines.length) {
      if (this.line.trim()) found.push((this.reader() ?? this.paragraph).call(this));
      else this.at++;
    }
    return found;
  }

  // The method for the block that starts at this line, unless that is a paragraph.
  reader() {
    if (this.depth >= DEEPEST) return null;
    if (FENCE.test(this.line)) return this.code;
    if (HEADING.test(this.line)) return this.heading;
    if (RULE.test(this.line)) return this.rule;
    if (QUOTE.test(this.line)) return this.quote;
    if (ITEM.test(this.line)) return this.list;
    return this.line.includes("|") && isDivider(this.lines[this.at + 1]) ? this.table : null;
  }

  paragraph() {
    return element("p", {}, spans(this.take((line) => line.trim() && !this.reader()).join("\n"), this.depth));
  }

  // A fence that is still open, as in a stream, runs to the end.
  code() {
    const { indent, fence, language } = FENCE.exec(this.lines[this.at++]).groups;
    const closing = new RegExp(`^\\s*${fence}+\\s*$`);
    const text = this.take((line) => !closing.test(line)).map((line) => outdented(line, indent.length)).join("\n");
    this.at++;
    const bar = element("div", {}, [element("span", {}, [language]), copyButton(() => text)]);
    return element("div", { className: "code" }, [bar, element("pre", {}, [element("code", {}, [text])])]);
  }

  heading() {
    const { level, title } = HEADING.exec(this.lines[this.at++]).groups;
    return element(`h${Math.min(level.length + 1, 6)}`, {}, spans(title, this.depth)); // h1 is the model's name
  }

  rule() {
    this.at++;
    return element("hr");
  }

  quote() {
    const lines = this.take((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", {}, new Blocks(lines, this.depth + 1).all());
  }

  list() {
    const { indent, number } = ITEM.exec(this.line).groups;
    const items = [];
    for (let item; (item = ITEM.exec(this.line ?? "")) && !item.groups.number === !number; ) {
      const first = this.lines[this.at++].slice(item[0].length);
      const rest = this.take((line) => !line.trim() || indentOf(line) > indent.length + 1);
      const lines = [first, ...rest.map((line) => outdented(line, item[0].length))];
      items.push(element("li", {}, new Blocks(lines, this.depth + 1).all()));
    }
    return number ? element("ol", { start: Number(number) }, items) : element("ul", {}, items);
  }

  table() {
    const [head, divider, ...body] = this.take((line) => line.includes("|")).map(cells);
    const aligned = divider.map((cell) => (cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "end") : ""));
    const row = (tag, texts) => {
      const made = texts.map((text) => element(tag, {}, spans(text, this.depth)));
      made.forEach((cell, column) => (cell.style.textAlign = aligned[column] ?? ""));
      return element("tr", {}, made);
    };
    return element("table", {}, [row("th", head), ...body.map((texts) => row("td", texts))]);
  }
}

// Blocks that have not changed stay in place, so that a selection in them outlasts a stream.
export function showMarkdown(parent, text) {
  const blocks = new Blocks(text.split(/\r?\n/), 0).all();
  const old = [...parent.children];
  blocks.forEach((block, index) => {
    if (!old[index]) parent.append(block);
    else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
  });
  for (const block of old.slice(blocks.length)) block.remove();
}
