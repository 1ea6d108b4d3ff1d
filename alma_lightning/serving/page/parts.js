// What every screen is made of. Users' text reaches the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);
export const model = {};

class Refusal extends Error {
  constructor(status, { detail, ...more }) {
    super(detail);
    Object.assign(this, { status }, more);
  }
}

const present = (children) => children.flat(3).filter((child) => child || child === 0);

export function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

// A message with its `code` marked up. What stands in quotes is a user's, and stays as it is.
export const prose = (message) =>
  message.split(/("[^"]*"|`[^`]+`)/).map((part) => (/^`.+`$/.test(part) ? make("code", {}, part.slice(1, -1)) : part));

export const section = (title, ...parts) => make("section", {}, make("h2", {}, title), ...parts);
export const fields = (...labels) => make("div", { className: "fields" }, ...labels);
export const box = (tone, ...parts) => make("div", { className: `box ${tone}` }, ...parts);
export const lines = (...all) => present(all).map((line) => make("p", {}, line));
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const listed = (names) => names.replaceAll("|", ", ");
export const linkTo = (id) => `#${encodeURIComponent(id)}`;
export const shownId = () => decodeURIComponent(location.hash.slice(1));

export async function call(route, query = {}, body = undefined) {
  const token = localStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) };
  const reply = await fetch(`${route}?${new URLSearchParams(query)}`, request).catch(() => {
    throw new Error("The service does not answer. What you typed is still here, so try again.");
  });
  if (reply.ok) return reply;
  throw new Refusal(reply.status, await reply.json().catch(() => ({ detail: `The service failed (${reply.status}).` })));
}

export const ask = async (...request) => (await call(...request)).json();

export function tell(tone, ...words) {
  byId("notice").replaceChildren(...present(words));
  Object.assign(byId("notice"), { className: tone, hidden: !words.length });
}

export function showAlarm(stands) {
  byId("alarm").hidden = !stands;
}

export function complain(error) {
  error.status === 401 ? dispatchEvent(new Event("needs-token")) : tell("caution", prose(error.message));
}

// A handler that shows what goes wrong. A second press does nothing while the first is under way.
export function once(work) {
  let isBusy = false;
  return async (event) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    await Promise.resolve(event).then(work).catch(complain);
    isBusy = false;
  };
}

export const second = (words, work) => make("button", { type: "button", className: "second", onclick: once(work) }, words);

export function show(title, ...parts) {
  const heading = make("h1", { tabIndex: -1 }, title);
  byId("screen").replaceChildren(make("div", {}, heading, ...parts));
  scrollTo(0, 0);
  (document.querySelector(".first :is(input, select, textarea, button), h2.first") ?? heading).focus();
}

// The way back has the focus, so that a second press of Enter confirms nothing.
export function confirmed(question, yes) {
  const buttons = [make("button", { className: "second", autofocus: true }, "Go back"), make("button", { value: "yes" }, yes)];
  const dialog = make("dialog", { ariaLabel: question }, make("p", {}, question), make("form", { method: "dialog" }, buttons));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
