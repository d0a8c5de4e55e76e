// Shows /openapi.json, and sends its examples.

import { button, call, curl, el, main, nav, whenReady } from "./common.js";

function fieldRows(schema, prefix = "") {
  return Object.entries(schema.properties ?? {}).flatMap(([name, field]) => {
    const type = field.enum?.join(" | ") ?? [field.type ?? "any"].flat().join(" | ");
    const need = schema.required?.includes(name) ? "required" : JSON.stringify(field.default);
    const cells = [el("code", prefix + name), type, need, field.description];
    return [el("tr", cells.map((cell) => el("td", cell))), ...fieldRows(field, `${name}.`)];
  });
}

function operation(path, method, { summary, requestBody, parameters, responses }) {
  const { schema, example } = requestBody?.content["application/json"] ?? {};
  const url = path.slice(1).replace("{name}", encodeURIComponent(parameters?.[0].schema.enum[0]));
  const reply = el("pre.reply");
  const send = async () => {
    reply.textContent = await call(url, example).then((response) => response.text(), (error) => error.message);
  };
  const head = el("tr", ["Field", "Type", "Default", ""].map((title) => el("th", title)));
  const statuses = Object.entries(responses).map(([status, x]) => el("li", el("code", status), ` ${x.description}`));
  return el(
    "details.card.operation",
    el("summary", el(`b.${method}`, method.toUpperCase()), el("code", path), el("span.note", summary)),
    schema && [el("div.scroll", el("table.fields", head, fieldRows(schema))), el("ul.note", statuses)],
    curl(url, example),
    el("div.actions", button("Send this", send)),
    reply,
  );
}

const { info, tags, paths } = await whenReady("openapi.json");
const operations = Object.entries(paths).flatMap(([path, methods]) => Object.entries(methods).map((x) => [path, ...x]));
const section = ({ name }) => [
  el("h3", { id: name }, name),
  operations.filter(([, , each]) => each.tags.includes(name)).map((each) => operation(...each)),
];
nav.append(...tags.map(({ name }) => el("a", { href: `#${name}` }, name)));
main.replaceChildren(
  el(
    "article",
    el("h2", `API of ${info.title} ${info.version}`),
    el("p.note", "A route under /models/{name} also answers at the root, where only one model fits it."),
    tags.map(section),
  ),
);
