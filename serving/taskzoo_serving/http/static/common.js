// What the playground and the API page share. Text only ever becomes text nodes: no markup is parsed here.

export const main = document.querySelector("main");
export const nav = document.querySelector("nav");

/** `el("p.note", {title: "…"}, "text", child)`. The properties may be left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

export const button = (label, onclick, classes = "") => el(`button${classes}`, { type: "button", onclick }, label);

/** The reply to a GET, or to a POST of `body`. A failure throws the server's message. */
export async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = reply.error?.message ?? reply.error ?? `Status ${response.status}.`; // OpenAI's errors are objects
  throw Object.assign(new Error(message), { status: response.status });
}

/** A GET's JSON, once the server has loaded and the user has given any key that it needs. */
export async function whenReady(path) {
  for (;;) {
    try {
      return await (await call(path)).json();
    } catch (error) {
      if (error.status === 401) {
        await askForKey();
      } else {
        main.replaceChildren(el("p.note", error.message));
        await new Promise((done) => setTimeout(done, 1000));
      }
    }
  }
}

function askForKey() {
  const input = el("input", { type: "password", name: "key", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const wrong = sessionStorage.getItem("key") && el("p.error", "That is not this server's key.");
  const form = el("form.card", el("label", "API key", input), wrong, el("div.actions", el("button.primary", "Go on")));
  main.replaceChildren(el("h2", "This server needs a key"), el("p.note", "It is kept until this tab is closed."), form);
  input.focus();
  return new Promise((done) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      done(sessionStorage.setItem("key", input.value.trim()));
    };
  });
}

/** The same request as a shell command, with a button that copies it. The key itself is never shown. */
export function curl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const parts = [`curl ${body?.stream ? "-N " : ""}${quoted(new URL(path, location.href).href)}`];
  if (sessionStorage.getItem("key")) parts.push('-H "Authorization: Bearer $TASKZOO_API_KEY"');
  if (body) parts.push("-H 'Content-Type: application/json'", `-d ${quoted(JSON.stringify(body))}`);
  const code = el("pre", parts.join(" "));
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code); // a page on plain HTTP has no clipboard
    await navigator.clipboard?.writeText(code.textContent);
  });
  return el("div.curl", code, copy);
}
