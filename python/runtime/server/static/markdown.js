// A little Markdown: code, headings, lists, tables and emphasis. Text only ever becomes text nodes,
// and there are no links or images, so a reply can neither run anything nor fetch anything.

const FENCE = /^\s*(`{3,})[^`]*$/;
const HEADING = /^#{1,6} +(.*)/;
const ITEM = /^( {0,3}(?:[-*]|(\d{1,9})[.)]) +)(.*)/;
const RULE = /^(-{3,}|\*{3,})\s*$/;
const TABLE_RULE = /^\s*\|[-:| ]+$/;
const SPAN = /(`[^`]+`|\*\*[^*\s][^*]*\*\*|(?<![\w*])\*(?!\s)[^*`\n]+(?<!\s)\*(?![\w*]))/;
const MAX_DEPTH = 8;

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function inline(text) {
  return text.split(SPAN).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part[0] === "`") return element("code", part.slice(1, -1));
    return part[1] === "*" ? element("strong", ...inline(part.slice(2, -2))) : element("em", part.slice(1, -1));
  });
}

// Each reader removes the lines of its block from the front of `lines`.

function takeWhile(lines, belongs) {
  const end = lines.findIndex((line) => !belongs(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function readCode(lines) {
  const [, fence] = FENCE.exec(lines.shift());
  const code = takeWhile(lines, (line) => !(FENCE.test(line) && line.trim().startsWith(fence)));
  lines.shift();
  return element("pre", code.join("\n"));
}

function readTable(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.trim().startsWith("|"));
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", ...cells.map((cell) => element(tag, ...inline(cell.trim()))));
  };
  return element("table", row("th", head), ...body.map((line) => row("td", line)));
}

function readList(lines, depth) {
  const first = ITEM.exec(lines[0])[2];
  const list = first ? Object.assign(element("ol"), { start: first }) : element("ul");
  for (let item; (item = ITEM.exec(lines[0] ?? "")) && !item[2] === !first; ) {
    const [, marker, , text] = item;
    lines.shift();
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > marker.search(/\S/) + 1);
    const inside = rest.map((line) => line.replace(/^ +/, (indent) => indent.slice(marker.length)));
    list.append(element("li", ...readBlocks([text, ...inside], depth + 1)));
  }
  return list;
}

function readBlocks(lines, depth) {
  const blocks = [];
  let paragraph = null;
  while (lines.length) {
    const [line, next = ""] = lines;
    const open = paragraph;
    paragraph = null;
    if (FENCE.test(line)) blocks.push(readCode(lines));
    else if (ITEM.test(line) && depth < MAX_DEPTH) blocks.push(readList(lines, depth));
    else if (line.trim().startsWith("|") && TABLE_RULE.test(next)) blocks.push(readTable(lines));
    else {
      lines.shift();
      if (HEADING.test(line)) blocks.push(element("h3", ...inline(HEADING.exec(line)[1])));
      else if (RULE.test(line)) blocks.push(element("hr"));
      else if (line.trim()) {
        paragraph = open ?? element("p");
        if (open) open.append("\n");
        else blocks.push(paragraph);
        paragraph.append(...inline(line));
      }
    }
  }
  return blocks;
}

export function render(text) {
  return readBlocks(text.split(/\r?\n/), 0);
}
