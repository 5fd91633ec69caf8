// Text from the user or the model enters the page only as text nodes, so it can never act as HTML.

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

export function copyButton(text) {
  const button = element("button", { type: "button", hidden: !navigator.clipboard }, ["Copy"]);
  button.addEventListener("click", async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}
