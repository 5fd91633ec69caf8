// The data holds the user's text, so it enters the page only as text nodes and titles.
const byId = (id) => document.getElementById(id);
const { model, texts, deadBelow, overloadedAbove, ...start } = JSON.parse(byId("data").textContent);
const [first, second] = texts;
const experts = [...first.load[0].keys()];
let block = start.block;
let picked = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;
const spelt = (token) => JSON.stringify(token).slice(1, -1).replaceAll('\\"', '"').replaceAll(" ", "␣");

// With two texts, the experts run from those that the first uses more to those that the second does.
function expertsInOrder() {
  const lean = (expert) => second.load[block][expert] - first.load[block][expert];
  return second ? experts.toSorted((a, b) => lean(a) - lean(b)) : experts;
}

function colours(order) {
  const found = [];
  order.forEach((expert, place) => {
    const hue = second ? 275 - (265 * place) / (order.length - 1) : place * 137.5;
    const step = 0.07 * (place % 2);
    found[expert] = `light-dark(oklch(${0.87 - step} 0.12 ${hue}), oklch(${0.39 + step} 0.1 ${hue}))`;
  });
  return found;
}

function textPanel(text) {
  text.spans = text.passages.map((pieces) => pieces.map((piece) => element("span", {}, piece)));
  const shown = text.chosen[0].length;
  const count = `${shown < text.tokens ? `${shown.toLocaleString("en")} of ` : ""}${text.tokens.toLocaleString("en")}`;
  const passages = text.spans.map((spans) => element("div", { dir: "auto" }, ...spans));
  const heading = element("h3", {}, element("bdi", {}, text.name), " ", element("small", {}, `${count} tokens`));
  return element("section", {}, heading, element("div", { className: "text", tabIndex: 0 }, ...passages));
}

function heatMap(text) {
  const rows = text.load.map((loads, number) => {
    const cells = loads.map((load, expert) => {
      const className = ["dead", "overloaded"].filter((state) => text[state][number].includes(expert)).join();
      const title = `Block ${number}, expert ${expert}: ${percent(load)} ${className}`;
      const cell = element("td", { className, title, onclick: () => show(number, expert) });
      cell.style.setProperty("--heat", percent(Math.min((load * experts.length) / overloadedAbove, 1)));
      return cell;
    });
    return element("tr", {}, element("th", { onclick: () => show(number, null) }, number), ...cells);
  });
  const every = experts.length > 16 ? 4 * Math.ceil(experts.length / 64) : 1;
  const numbers = experts.map((expert) => element("th", {}, expert % every ? "" : expert));
  const head = element("thead", {}, element("tr", {}, element("th"), ...numbers));
  const counts = `${text.dead.flat().length} dead, ${text.overloaded.flat().length} overloaded`;
  const heading = element("h3", {}, element("bdi", {}, text.name), " ", element("small", {}, counts));
  text.rows = rows;
  return element("section", {}, heading, element("table", { className: "map" }, head, element("tbody", {}, ...rows)));
}

function paint(text, colour) {
  text.spans.flat().forEach((span, token) => {
    const [chosen, percents] = [text.chosen[block][token], text.percents[block][token]];
    const place = picked === null ? 0 : chosen.indexOf(picked);
    const strength = place < 0 ? 0 : 25 + (75 * percents[place]) / Math.max(percents[0], 1);
    span.style.background = `color-mix(in oklab, ${colour[picked ?? chosen[0]]} ${strength}%, transparent)`;
    span.title = chosen.map((expert, index) => `Expert ${expert}: ${percents[index]}%`).join("\n");
  });
  text.rows.forEach((row, number) => row.classList.toggle("current", number === block));
}

function favouritesRow(expert, colour) {
  const cells = texts.flatMap((text) => [
    element("td", {}, percent(text.load[block][expert])),
    element("td", {}, ...text.favourites[block][expert].map((token) => element("code", {}, spelt(token)))),
  ]);
  return element("tr", {}, element("td", { style: `background: ${colour}` }, expert), ...cells);
}

function show(number, expert) {
  [block, picked] = [number, expert];
  const order = expertsInOrder();
  const colour = colours(order);
  byId("block").value = byId("number").value = block;
  byId("differs").textContent = second ? `${percent(second.difference[block], 0)} of the load differs` : "";
  [...byId("experts").children].forEach((button, place) => {
    const own = order[place];
    button.textContent = own;
    button.ariaLabel = `Expert ${own}`;
    button.ariaPressed = own === picked;
    button.style.background = colour[own];
    button.onclick = () => show(block, own === picked ? null : own);
  });
  for (const text of texts) paint(text, colour);
  const titles = ["Expert", ...texts.flatMap((text) => ["Load", text.name])].map((title) => element("th", {}, title));
  byId("favourites").replaceChildren(element("tr", {}, ...titles), ...order.map((own) => favouritesRow(own, colour[own])));
}

document.title = `Experts of ${model}`;
byId("model").textContent = model;
byId("key").textContent =
  "A token has the colour of its likeliest expert. " +
  (second ? "Blue ones lean to the first text, red to the second. " : "") +
  "Pick one to see all its tokens.";
byId("scale").textContent =
  `A row is a block, and a column an expert. A dot is dead, under ${deadBelow} times an even load. ` +
  `Red is overloaded, over ${overloadedAbove} times.`;
byId("experts").append(...experts.map(() => element("button")));
byId("texts").append(...texts.map(textPanel));
byId("maps").append(...texts.map(heatMap));
byId("block").max = first.load.length - 1;
byId("block").oninput = (event) => show(event.target.valueAsNumber, null);
show(block, null);
