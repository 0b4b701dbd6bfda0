import { element, render } from "./markdown.js";

const $ = (selector) => document.querySelector(selector);
const input = $("#input");

let history = [];
let running = null; // aborts the reply in progress

async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  const key = $("#key").value.trim();
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && !$("#settings").open) {
    $("#settings").showModal();
    $("#key").focus();
  }
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the server closed the connection");
}

class Reply {
  content = "";
  reasoning = "";
  error = "";
  note = "";
  #node = $("#reply").content.firstElementChild.cloneNode(true);
  #sent = performance.now();
  #first = 0;
  #last = 0;
  #tokens = 0; // counted in chunks until the usage arrives
  #prompt = "";
  #drawing = false;

  constructor() {
    $("#log").append(this.#node);
    this.draw();
  }

  add({ choices: [choice], usage }) {
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    if (content || reasoning) {
      if (content && !this.content) this.#node.querySelector("details").open = false;
      this.content += content;
      this.reasoning += reasoning;
      this.#last = performance.now();
      this.#first ||= this.#last;
      this.#tokens += 1;
    }
    if (choice?.finish_reason === "length") this.note = "cut off at the limit";
    if (usage) {
      this.#last = performance.now();
      this.#tokens = usage.completion_tokens;
      this.#prompt = `prompt ${usage.prompt_tokens} (${usage.prompt_tokens_details.cached_tokens} cached)`;
    }
    // The page may share its cores with the model, so it draws ten times a second at most.
    if (!this.#drawing) setTimeout(() => this.draw(), 100);
    this.#drawing = true;
  }

  draw() {
    this.#drawing = false;
    const part = (selector) => this.#node.querySelector(selector);
    const main = $("main");
    const following = main.scrollHeight - main.scrollTop - main.clientHeight < 60;
    part("details").hidden = !this.reasoning;
    part(".reasoning").textContent = this.reasoning;
    part(".answer").replaceChildren(...render(this.content));
    part(".error").hidden = !this.error;
    part(".error").textContent = `Error: ${this.error}`;
    part(".speed").textContent = this.#facts().filter(Boolean).join(" · ");
    if (following) main.scrollTop = main.scrollHeight;
  }

  #facts() {
    if (!this.#first) return [this.note || this.#prompt || (this.error ? "" : "Reading the prompt…")];
    const seconds = (this.#last - this.#first) / 1000;
    return [
      seconds > 0 && `${((this.#tokens - 1) / seconds).toFixed(1)} tokens/s`,
      `${this.#tokens} tokens`,
      `first after ${((this.#first - this.#sent) / 1000).toFixed(2)} s`,
      this.#prompt,
      this.note,
    ];
  }
}

function requestBody(messages) {
  const system = $("#system").value.trim();
  const temperature = $("#temperature").valueAsNumber;
  return JSON.stringify({
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: Number.isNaN(temperature) ? null : temperature,
    stream: true,
    stream_options: { include_usage: true },
  });
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
  input.focus();
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

async function send(text) {
  const turns = history; // "New chat" may replace it meanwhile
  const question = { role: "user", content: text };
  $("#log").append(Object.assign(element("article", text), { className: "user" }));
  const reply = new Reply();
  $("main").scrollTop = $("main").scrollHeight;
  setRunning(new AbortController());
  try {
    const options = { method: "POST", body: requestBody([...turns, question]), signal: running.signal };
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) reply.add(chunk);
  } catch (error) {
    if (running.signal.aborted) reply.note = "stopped";
    else reply.error = error.message;
  }
  if (reply.content || !reply.error) {
    turns.push(question, { role: "assistant", content: reply.content, reasoning_content: reply.reasoning || null });
  } else if (!input.value) {
    setInput(text); // so that it can be sent again
  }
  reply.draw();
  setRunning(null);
}

async function showModel() {
  try {
    $("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    $("#model").textContent = error.message;
    if (error.status === 503) setTimeout(showModel, 1000);
  }
}

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value.trim();
  if (!text || running) return;
  setInput("");
  send(text);
});
input.addEventListener("input", fitInput);
input.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("#composer").requestSubmit();
  }
});
$("#stop").addEventListener("click", () => running?.abort());
$("#clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  $("#log").replaceChildren();
  input.focus();
});
$("#show-settings").addEventListener("click", () => $("#settings").showModal());
$("#settings").addEventListener("close", () => $("#key").value && showModel());
showModel();
