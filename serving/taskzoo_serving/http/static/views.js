// A view for each shape that a task can declare. Given a model, each returns:
//   fields           the form's elements
//   fill(example)    puts a value of `inputs` into them
//   read()           the request's `inputs`
//   actions          further buttons, if any
//   show(reply, inputs), or for a stream, begin(inputs), which returns {node, add(piece)}

import { button, el } from "./common.js";

const area = (name, rows, placeholder = "") => el("textarea", { name, rows, placeholder, dir: "auto" });
const field = (label, input) => el("label", label, input);
const lines = (input) => input.value.split("\n").filter((line) => line.trim());
const percent = (score) => `${(100 * score).toFixed(1)}%`;
const json = (value) => el("pre", JSON.stringify(value, null, 2));
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

/** Rows of [label, score]. Scores that are not probabilities are drawn by their sigmoid. */
function bars(rows) {
  const shares = rows.every(([, score]) => score >= 0 && score <= 1);
  const row = ([label, score]) => [
    el("span", { dir: "auto" }, label),
    el("span.track", styled(el("span.bar"), { width: percent(shares ? score : 1 / (1 + Math.exp(-score))) })),
    el("span.number", shares ? percent(score) : score.toFixed(3)),
  ];
  return el("div.bars", rows.map(row));
}

/** `spans` are in order and count code points, which JavaScript's string indexes do not. */
function marked(text, spans, mark) {
  const points = Array.from(text);
  const passage = el("p.passage", { dir: "auto" });
  let at = 0;
  for (const span of spans) {
    passage.append(points.slice(at, span.start).join(""), mark(points.slice(span.start, span.end).join(""), span));
    at = span.end;
  }
  passage.append(points.slice(at).join(""));
  return passage;
}

function oneText(label, show) {
  const text = area("text", 3);
  return { fields: field(label, text), fill: (example) => (text.value = example), read: () => text.value, show };
}

const MOST_COMPARED = 24;

function similarity() {
  const texts = area("texts", 6);
  const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
  const cell = (a, b) => {
    const cosine = dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);
    return styled(el(cosine > 0.6 ? "td.hot" : "td", cosine.toFixed(2)), { "--heat": percent(Math.max(0, cosine)) });
  };
  return {
    fields: field("Texts, one a line", texts),
    fill: (example) => (texts.value = [example].flat().join("\n")),
    read() {
      if (!lines(texts).length || lines(texts).length > MOST_COMPARED) throw Error(`Give 1 to ${MOST_COMPARED} texts.`);
      return lines(texts);
    },
    show(vectors, inputs) {
      const head = el("tr", el("th"), inputs.map((_, at) => el("th.number", at + 1)));
      const row = (a, at) => el("tr", el("th", el("b", at + 1), inputs[at]), vectors.map((b) => cell(a, b)));
      const title = el("h3", `Cosine similarity, in ${vectors[0].length} dimensions`);
      return [title, el("div.scroll", el("table.heat", head, vectors.map(row)))];
    },
  };
}

function entities(model) {
  const kinds = [...new Set((model.labels ?? []).map((label) => label.replace(/^[BIESLU]-/, "")))];
  const mark = (text, { entity_group: kind, score }) => {
    const node = el("mark", { title: percent(score) }, text, el("small", kind));
    return styled(node, { "--hue": (kinds.indexOf(kind) * 137.5 + 40) % 360 });
  };
  return oneText("Text", (found, text) => [
    marked(text, found, mark),
    found.length ? bars(found.map((x) => [`${x.word} · ${x.entity_group}`, x.score])) : el("p.note", "No entities."),
  ]);
}

function answers() {
  const question = el("input", { name: "question", dir: "auto" });
  const context = area("context", 5);
  return {
    fields: [field("Question", question), field("Context", context)],
    fill: (example) => ([question.value, context.value] = [example.question, example.context]),
    read: () => ({ question: question.value, context: context.value }),
    show(reply, inputs) {
      const found = [reply].flat();
      const passage = marked(inputs.context, found[0].answer ? [found[0]] : [], (text) => el("mark", text));
      return [passage, bars(found.map((each) => [each.answer || "(no answer)", each.score]))];
    },
  };
}

function masks() {
  return oneText("Text, with [MASK] for each missing word", (reply) => {
    const found = Array.isArray(reply[0]) ? reply : [reply];
    return found.map((candidates, at) => [
      el("h3", found.length > 1 ? `Mask ${at + 1}` : "Candidates"),
      bars(candidates.map((each) => [each.token_str, each.score])),
    ]);
  });
}

function labels(model) {
  const ranks = model.labels?.length === 1;
  const [first, second] = [area("text", ranks ? 1 : 3), area("text_pair", ranks ? 4 : 1)];
  return {
    fields: [
      field(ranks ? "Query" : "Text", first),
      field(ranks ? "Texts to rank, one a line" : "Second text, for a model of pairs", second),
    ],
    fill(example) {
      const items = [example].flat();
      first.value = items[0].text ?? items[0];
      second.value = items.map((item) => item.text_pair ?? "").join("\n");
    },
    read() {
      if (!second.value.trim()) return first.value;
      return (ranks ? lines(second) : [second.value]).map((text_pair) => ({ text: first.value, text_pair }));
    },
    show(reply, inputs) {
      if (!ranks || !Array.isArray(inputs)) return bars(reply[0].map((each) => [each.label, each.score]));
      return bars(inputs.map((item, at) => [item.text_pair, reply[at][0].score]).sort((a, b) => b[1] - a[1]));
    },
  };
}

function continuation() {
  return {
    ...oneText("Text to continue"),
    begin(prompt) {
      const written = el("mark");
      return { node: el("p.passage", { dir: "auto" }, prompt, written), add: (piece) => written.append(piece) };
    },
  };
}

function chat() {
  const [text, transcript] = [area("message", 2, "Enter sends. Shift+Enter begins a line."), el("div.chat")];
  const bubble = ({ role, content }) => el(`p.${role}`, { dir: "auto" }, content);
  let messages = [];
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    text.form.requestSubmit();
  };
  const clear = () => transcript.replaceChildren(...(messages = []));
  return {
    fields: [transcript, field("Message", text)],
    actions: button("New chat", clear),
    fill(example) {
      clear();
      text.value = Array.isArray(example) ? example[0].at(-1).content : example;
    },
    read() {
      if (!text.value.trim()) throw Error("Write a message first.");
      return [[...messages, { role: "user", content: text.value }]];
    },
    begin([sent]) {
      const answer = { role: "assistant", content: "" };
      const node = bubble(answer);
      transcript.append(bubble(sent.at(-1)), node);
      messages = [...sent, answer];
      text.value = "";
      const add = (piece) => {
        node.textContent = answer.content += piece;
        transcript.scrollTop = transcript.scrollHeight;
      };
      return { add };
    },
  };
}

/** For any other task: a field for each key of its first example. What is not text there is typed as JSON. */
function general(model) {
  const [first = ""] = model.examples;
  const keyed = first?.constructor === Object;
  const entries = (example) => (keyed ? Object.entries(example) : [["inputs", example]]);
  const inputs = entries(first).map(([name, value]) => [name, typeof value === "string", area(name, 3)]);
  const parsed = (name, text) => {
    try {
      return JSON.parse(text);
    } catch (error) {
      throw Error(`${name} must be JSON: ${error.message}`);
    }
  };
  return {
    fields: inputs.map(([name, isText, input]) => field(isText ? name : `${name}, as JSON`, input)),
    fill(example) {
      const values = new Map(entries(example));
      for (const [name, , input] of inputs) input.value = asText(values.get(name) ?? "");
    },
    read() {
      const values = inputs.map(([name, isText, { value }]) => [name, isText ? value : parsed(name, value)]);
      return keyed ? Object.fromEntries(values) : values[0][1];
    },
    show: json,
  };
}

const VIEWS = {
  "feature-extraction": similarity,
  "token-classification": entities,
  "question-answering": answers,
  "fill-mask": masks,
  "text-classification": labels,
  "text-generation": (model) => (model.chat ? chat() : continuation()),
};

export const viewOf = (model) => (VIEWS[model.shape] ?? general)(model);
