// The page around a view: the list of models, the options, and each request's time and command.

import { button, call, curl, el, main, nav, whenReady } from "./common.js";
import { viewOf } from "./views.js";

const MOST_REPLY_CHARS = 20000;

/** An element for one of the task's options, and a function that gives its value if it is set. */
function optionField(name, schema) {
  const placeholder = schema.type === "array" ? "one a line" : String(schema.default ?? "");
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  const { minimum: min = "", maximum: max = "" } = schema;
  const parse = (type) => (text) => (type === "string" ? text : type === "boolean" ? text === "true" : Number(text));
  let input = el("input", { name, placeholder });
  if (choices) input = el("select", { name }, ["", ...choices].map((x) => new Option(String(x) || "default", x)));
  else if (schema.type === "array") input = el("textarea", { name, placeholder, rows: 1 });
  else if (schema.type !== "string") Object.assign(input, { type: "number", min, max, step: "any" });
  const read = () => {
    if (input.validity.badInput) throw Error(`${name} must be a number.`);
    if (!input.value) return undefined;
    if (schema.type !== "array") return parse(schema.type)(input.value);
    return input.value.split("\n").filter(Boolean).map(parse(schema.items.type));
  };
  return [el("label", el("code", name), input, el("small", schema.description)), () => [name, read()]];
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw Error(event.error);
      yield event;
    }
  }
  throw Error("The reply broke off.");
}

const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`);

/** Send one request, and show its reply in `output`. Gives what there is to say of it besides its time. */
async function ask(view, path, body, output, signal) {
  const start = performance.now();
  const response = await call(path, body, signal);
  if (!body.stream) {
    const reply = await response.json();
    const [ms, cut] = [performance.now() - start, Number(response.headers.get("x-truncated-inputs"))];
    const warning = cut > 0 && el("p.warning", `${cut} of the inputs passed the model's limit, and lost their ends.`);
    output.append(el("div", warning, view.show(reply, body.inputs)));
    return { reply, facts: [duration(ms), `${response.headers.get("x-tokens")} tokens`] };
  }
  const { node, add } = view.begin(body.inputs);
  if (node) output.append(node);
  let first, reply;
  for await (reply of events(response)) {
    first ??= performance.now() - start;
    add(reply.token.text);
  }
  const [ms, { generated_tokens: count, finish_reason: reason }] = [performance.now() - start, reply.details];
  const facts = [duration(ms), `first text after ${duration(first)}`, `${count} tokens`];
  return { reply, facts: [...facts, reason === "length" && "cut at max_new_tokens or the context's end"] };
}

function exampleLabel(example) {
  if (typeof example === "string") return example;
  const first = example?.content ?? Object.values(example ?? {})[0];
  return first === undefined ? JSON.stringify(example) : exampleLabel(first);
}

function page(model) {
  const view = viewOf(model);
  const options = Object.entries(model.options).map((entry) => optionField(...entry));
  const path = `models/${encodeURIComponent(model.name)}`;
  const [output, record] = [el("section.card.output", { ariaLive: "polite" }), el("section.record")];
  const submit = el("button.primary", view.actions ? "Send" : "Run");
  const stop = Object.assign(button("Stop", () => running.abort()), { hidden: true });
  let running;

  async function run(event) {
    event.preventDefault();
    if (submit.disabled) return;
    running = new AbortController();
    [submit.disabled, stop.hidden] = [true, !view.begin];
    output.replaceChildren();
    record.replaceChildren();
    try {
      const parameters = Object.fromEntries(options.map(([, read]) => read()).filter(([, x]) => x !== undefined));
      const body = { inputs: view.read(), ...(Object.keys(parameters).length && { parameters }) };
      if (view.begin) Object.assign(body, { parameters: { ...parameters, details: true }, stream: true });
      record.append(curl(path, body));
      const { reply, facts } = await ask(view, path, body, output, running.signal);
      const text = JSON.stringify(reply, null, 2);
      const shown = text.length > MOST_REPLY_CHARS ? `${text.slice(0, MOST_REPLY_CHARS)}\n…` : text;
      record.prepend(el("p.facts", facts.filter(Boolean).join(" · ")));
      record.append(el("details", el("summary", body.stream ? "Last event" : "Reply as JSON"), el("pre", shown)));
    } catch (error) {
      if (error.name === "AbortError") record.prepend(el("p.facts", "Stopped"));
      else output.append(el("p.error", { role: "alert" }, error.message));
    } finally {
      [submit.disabled, stop.hidden] = [false, true];
    }
  }

  const example = (inputs) =>
    button(exampleLabel(inputs), () => submit.disabled || (view.fill(inputs), form.requestSubmit()), ".example");
  const form = el(
    "form.card",
    { onsubmit: run, noValidate: true },
    view.fields,
    options.length > 0 && el("details", el("summary", "Options"), el("div.options", options.map(([node]) => node))),
    el("div.actions", submit, stop, view.actions, el("small", "Ctrl+Enter")),
  );
  // Not `onkeydown`: such a handler swallows the key whenever it returns false.
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  if (model.examples.length) view.fill(model.examples[0]);
  const tags = [model.source, model.precision, model.device, `${model.max_length} tokens at once`].filter(Boolean);
  return el(
    "article",
    el("h2", model.name),
    el("p.note", model.summary),
    el("p.tags", tags.map((tag) => el("span", tag))),
    el("div.examples", el("small", "Try"), model.examples.map(example)),
    form,
    output,
    record,
  );
}

const { models } = await whenReady("models");
const links = models.map((x) => el("a", { href: `#${encodeURIComponent(x.name)}` }, x.name, el("small", x.task)));
const pages = []; // kept, so that a model's text is still there after a look at another

function open() {
  const chosen = Math.max(0, links.findIndex((link) => link.hash === location.hash));
  links.forEach((link, at) => (link.ariaCurrent = at === chosen ? "page" : null));
  main.replaceChildren((pages[chosen] ??= page(models[chosen])));
}

nav.append(...links);
addEventListener("hashchange", open);
open();
