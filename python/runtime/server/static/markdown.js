// A little Markdown: code, headings, lists and bold. Text only ever becomes text nodes, and
// there are no links or images, so a reply can neither run anything nor fetch anything.

const FENCE = /^\s*```/;
const HEADING = /^#{1,6} +(.*)/;
const ITEM = /^(?:[-*]|(\d{1,9})[.)]) +(.*)/;

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function inline(text) {
  return text.split(/(`[^`]+`|\*\*[^*\s][^*]*\*\*)/).map((part, index) => {
    if (index % 2 === 0) return part;
    return part[0] === "`" ? element("code", part.slice(1, -1)) : element("strong", part.slice(2, -2));
  });
}

export function render(text) {
  const blocks = [];
  let open = null; // the block that the next line may join
  const start = (tag) => blocks.push((open = element(tag)));

  for (const line of text.split("\n")) {
    const inCode = open?.localName === "pre";
    const heading = HEADING.exec(line);
    const item = ITEM.exec(line);
    if (FENCE.test(line)) {
      if (inCode) open = null;
      else start("pre");
    } else if (inCode) {
      open.append(line + "\n");
    } else if (!line.trim()) {
      open = null;
    } else if (heading) {
      blocks.push(element("h3", ...inline(heading[1])));
      open = null;
    } else if (item) {
      const tag = item[1] ? "ol" : "ul";
      if (open?.localName !== tag) start(tag);
      const entry = open.appendChild(element("li", ...inline(item[2])));
      if (item[1]) entry.value = item[1];
    } else if (open) {
      (open.localName === "p" ? open : open.lastChild).append("\n", ...inline(line));
    } else {
      start("p");
      open.append(...inline(line));
    }
  }
  return blocks;
}
