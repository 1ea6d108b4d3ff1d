// The page for the bench. Users' text reaches it only as text nodes, never as markup.
"use strict";

const MOST_IN_A_MENU = 200;
const MOST_LETTERS_SHOWN = 60;
const LONG_KINDS = ["text", "dna", "array"];
const WHY_NOT = {
  aleatoric: "Its results fit several classes.",
  epistemic: "The model knows too few cases like it.",
  missing: "A measurement that it needed is missing.",
  novel: "It is unlike any case that the model has seen.",
  implausible: "One of its results is outside all that the model has seen. Check the value and its unit.",
};
const STATES = { holds: ["The promise holds", "good"], alarm: ["Alarm", "caution"], unknown: ["Not known yet", ""] };
const byId = (id) => document.getElementById(id);
let model;
let isBusy = false;

class NeedsToken extends Error {}

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

async function call(route, body) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const reply = await fetch(route, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The service does not answer. What you typed is still here, so try again.");
  });
  if (reply.status === 401) throw new NeedsToken();
  if (!reply.ok) throw new Error((await reply.json()).detail);
  return reply;
}

const ask = async (route, body) => (await call(route, body)).json();

function complain(words) {
  Object.assign(byId("problem"), { textContent: words, hidden: !words });
}

async function attempt(work) {
  complain("");
  try {
    await work();
  } catch (error) {
    error instanceof NeedsToken ? showToken() : complain(error.message);
  }
}

// A second press of a button does nothing while the first is under way.
const once = (work) => async (event) => {
  event.preventDefault();
  if (isBusy) return;
  isBusy = true;
  await attempt(work);
  isBusy = false;
};

function show(title, ...parts) {
  const heading = make("h1", { tabIndex: -1 }, title);
  byId("screen").replaceChildren(make("div", {}, heading, ...parts));
  scrollTo(0, 0);
  (document.querySelector(".first :is(input, select, textarea), h2.first") ?? heading).focus();
}

const section = (title, ...parts) => make("section", {}, make("h2", {}, title), ...parts);
const labelled = (words, input, className = "") => make("label", { className }, words, input);
const fields = (...labels) => make("div", { className: "fields" }, ...labels);
const second = (words, work) => make("button", { type: "button", className: "second", onclick: once(work) }, words);
const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
// Less what the page shows anyway, and the advice for whoever fits a model.
const remarkOn = (decision) => decision.note.replace(/ ?It is unfinished\.$|; or, before fitting[^.]*/g, "");
const listed = (names) => names.replaceAll("|", ", ");

function menu(choices, value = "") {
  const options = [...new Set(["", ...choices, value])].map((own) => make("option", { value: own }, own));
  return Object.assign(make("select", {}, options), { value });
}

function showToken() {
  if (sessionStorage.getItem("token")) complain("That token is not the service's.");
  const input = make("input", { type: "password", required: true, pattern: "[ -~]+" });
  const submit = () => {
    sessionStorage.setItem("token", input.value.trim());
    return route();
  };
  const form = make("form", { className: "first", onsubmit: once(submit) }, fields(labelled("Token", input)));
  form.append(make("button", {}, "Go on"));
  show("This service needs its token", form);
}

// All cases.

async function showHome() {
  const [cases, monitor] = await Promise.all([ask("bench/cases"), ask("monitor?quick=true")]);
  show(
    "Cases",
    startForm(),
    caseList("Open cases", cases.open, (own) => `Measure ${listed(own.next_modality)}`),
    caseList("Finished, with no outcome yet", cases.finished, (own) => own.label || "No answer"),
    monitorSection(monitor),
    section("Log", second("Download as a table", downloadLog)),
  );
}

function startForm() {
  const { id, ordered, strata, group, date } = model.columns;
  const measured = model.modalities.flatMap((modality) => modality.columns);
  const others = [...new Set([strata, group, date])].filter((name) => name && name !== id && !measured.includes(name));
  const inputs = others.map((name) => [name, name === strata ? menu(model.strata) : make("input", {})]);
  const orderable = ordered ? model.modalities.filter((modality) => !modality.given) : [];
  const boxes = orderable.map((modality) => make("input", { type: "checkbox", value: modality.name }));
  const name = make("input", { required: true, maxLength: 200, autocomplete: "off" });
  const submit = async () => {
    const cells = Object.fromEntries(inputs.map(([column, input]) => [column, input.value]));
    if (ordered) cells[ordered] = boxes.filter((box) => box.checked).map((box) => box.value).join("|");
    const view = await ask("bench/case", { id: name.value, cells, start: true });
    history.pushState(null, "", `#${encodeURIComponent(view.decision.id)}`);
    showCase(view);
  };
  return make(
    "form",
    { className: "first", onsubmit: once(submit) },
    fields(labelled("Case id", name), inputs.map(([column, input]) => labelled(column, input))),
    ordered && make("fieldset", {}, make("legend", {}, "Ordered"), boxes.map((box) => make("label", {}, box, box.value))),
    make("button", {}, "Start or open"),
  );
}

function caseList(title, cases, describe) {
  const link = (own) =>
    make(
      "a",
      { href: `#${encodeURIComponent(own.id)}` },
      make("b", {}, own.id),
      make("span", {}, describe(own)),
      make("small", {}, when(own.time)),
    );
  return section(
    title,
    cases.length ? make("ul", { className: "cases" }, cases.map((own) => make("li", {}, link(own)))) : make("p", {}, "None."),
    cases.length >= 50 && make("p", {}, make("small", {}, "These are the newest. Open any other by its id.")),
  );
}

function monitorSection(monitor) {
  const [state, tone] = STATES[monitor.status];
  const check = async () => part.replaceWith(monitorSection(await ask("monitor")));
  const age = monitor.time ? `That was ${when(monitor.time)}, and the log has grown since. ` : "";
  const part = section(
    "Monitor",
    make(
      "div",
      { className: `box ${tone}` },
      make("b", {}, state),
      [...monitor.summary, ...monitor.warnings].map((line) => make("p", {}, line)),
    ),
    !monitor.current && make("p", {}, `${age}A large log takes a while to check.`),
    !monitor.current && second("Check now", check),
  );
  return part;
}

async function downloadLog() {
  const href = URL.createObjectURL(await (await call("log")).blob());
  make("a", { href, download: "log.csv" }).click();
  URL.revokeObjectURL(href);
}

// One case.

function showCase(view, saved = "") {
  const { decision } = view;
  const decideAgain = async () => showCase(await ask("bench/results", { id: decision.id, cells: {} }));
  const request = ([name, price], place) =>
    section(`Measure ${name}, at a price of ${price}`, resultsForm(view, name, place ? "" : "first"));
  const remark = remarkOn(decision);
  show(
    `Case ${decision.id}`,
    saved && make("p", { className: "box good", role: "status" }, saved),
    !view.is_current && make("p", { className: "box caution" }, `Another model decided this: ${decision.model}.`),
    !view.is_current && second("Decide again with this model", decideAgain),
    decision.decision === "acquire" ? remark && make("p", { className: "box caution" }, remark) : verdict(view),
    view.prices.map(request),
    view.steps.length > 0 && section(decision.decision === "acquire" ? "So far" : "Why", reasons(view)),
    section("True outcome", outcomeForm(view)),
  );
}

function verdict(view) {
  const { decision } = view;
  const isAnswered = decision.decision === "answer";
  const isPromised = decision.promised === "yes";
  const rank = decision.rank ? ` (${decision.rank})` : "";
  const lines = [
    isAnswered ? `Its probability is ${Math.min(100 * decision.probability, 99.9).toFixed(1)}%.` : WHY_NOT[decision.reason],
    !isAnswered && decision.set && `Still possible: ${listed(decision.set)}.`,
    decision.lineage,
    decision.nearest && `The nearest reference is ${decision.nearest}, at a similarity of ${decision.similarity}.`,
    make("b", {}, isPromised ? "The promise covers this decision." : "No promise covers this decision."),
    decision.note,
    `It cost ${view.cost}, and was decided ${when(view.time)}.`,
  ];
  return make(
    "div",
    { className: `box ${isAnswered && isPromised ? "good" : "caution"}` },
    make("h2", { className: "first", tabIndex: -1 }, isAnswered ? `Answer: ${decision.label}${rank}` : "No answer: refer it"),
    lines.filter(Boolean).map((line) => make("p", {}, line)),
  );
}

function reasons(view) {
  const reason = (step) => {
    const modality = model.modalities.find((own) => own.name === step.modality);
    const shortened = (cell) => (cell.length > MOST_LETTERS_SHOWN ? `${cell.slice(0, MOST_LETTERS_SHOWN)}…` : cell);
    const results = modality.columns
      .filter((name) => step.status === "bought" && Object.hasOwn(view.cells, name))
      .map((name) => `${name}: ${modality.kind === "image" ? "a photo" : shortened(view.cells[name])}`);
    return make(
      "li",
      {},
      make("p", {}, make("b", {}, step.modality), " ", make("small", {}, results.join("; "))),
      make("p", {}, step.change),
      make("details", {}, make("summary", {}, `Correct ${step.modality}`), resultsForm(view, step.modality, "")),
    );
  };
  return make("ol", { className: "steps" }, view.steps.map(reason));
}

function inputFor(modality, column, value) {
  if (modality.kind === "image") return make("input", { type: "file", accept: "image/*" });
  if (LONG_KINDS.includes(modality.kind)) return make("textarea", { rows: 4, value, spellcheck: false });
  const { choices, range } = modality.usual[column] ?? {};
  if (choices) return menu(choices, value);
  const [, unit = ""] = modality.holds[column].match(/^numbers in( .*)/) ?? [];
  const placeholder = range ? `${range.map((end) => Number(end.toPrecision(3))).join(" to ")}${unit}` : "";
  return make("input", { value, placeholder, autocomplete: "off" });
}

function contentOf(input) {
  if (!input.files?.length) return input.value;
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(input.files[0]);
  });
}

function resultsForm(view, name, className) {
  const modality = model.modalities.find((own) => own.name === name);
  const known = (column) => (Object.hasOwn(view.cells, column) && view.cells[column] !== "failed" ? view.cells[column] : "");
  const inputs = modality.columns.map((column) => inputFor(modality, column, known(column)));
  const send = async (values) => {
    const cells = Object.fromEntries(modality.columns.map((column, place) => [column, values[place] ?? ""]));
    const next = await ask("bench/results", { id: view.decision.id, cells });
    const isStillAsked = next.prices.some(([asked]) => asked === name);
    if (isStillAsked && next.decision.note.startsWith("The cell")) {
      throw new Error(remarkOn(next.decision)); // so that what was typed stays
    }
    showCase(next);
  };
  const submit = async () => {
    const values = await Promise.all(inputs.map(contentOf));
    if (!values.some((value) => value.trim())) throw new Error(`Fill in ${name}, or say that it failed.`);
    await send(values);
  };
  const width = ["table", "geo"].includes(modality.kind) ? "" : "wide";
  return make(
    "form",
    { className, onsubmit: once(submit) },
    fields(inputs.map((input, place) => labelled(modality.columns[place], input, width))),
    make("button", {}, "Save the results"),
    second("It failed", () => send(["failed"])),
  );
}

function outcomeForm(view) {
  const isOpenEnded = model.takes_new_classes || model.classes.length > MOST_IN_A_MENU;
  const input = isOpenEnded ? make("input", { value: view.outcome }) : menu(model.classes, view.outcome);
  const submit = async () => {
    const { id } = view.decision;
    await ask("outcomes", { outcomes: [{ id, label: input.value }] });
    showCase(await ask("bench/case", { id, cells: {} }), input.value ? "The outcome is saved." : "It has no outcome now.");
  };
  const label = labelled(`${model.columns.label}, once it is known`, input);
  return make("form", { onsubmit: once(submit) }, fields(label), make("button", { className: "second" }, "Save the outcome"));
}

async function route() {
  model = await ask("model");
  byId("promise").textContent = `Model ${model.model}. ${model.promise}`;
  const id = decodeURIComponent(location.hash.slice(1));
  id ? showCase(await ask("bench/case", { id, cells: {} })) : await showHome();
}

addEventListener("hashchange", () => attempt(route));
byId("home").onclick = () => location.hash || attempt(route);
attempt(route);
