// One case: its decision, all its results, and the forms that change them.
import { asSent, detailColumns, detailFields, draftOf, field, keepDrafts, markFaults, orderOf } from "./forms.js";
import { ask, box, byId, call, confirmed, fields, lines, linkTo, listed, make, model, once, prose } from "./parts.js";
import { second, section, show, showAlarm, shownId, tell, when } from "./parts.js";

const MOST_LETTERS_SHOWN = 60;
const MARKS = ["failed", "pending"];
const SOURCES = { post: "from a program", page: "at the bench", cancelling: "at the bench" };
const WHY_NOT = {
  aleatoric: "Its results fit several classes.",
  epistemic: "The model knows too few cases like it.",
  missing: "A measurement that it needed is missing.",
  novel: "It is unlike any case that the model has seen.",
  implausible: "One of its results is outside all that the model has seen. Check the value and its unit.",
};
const saving = new Set(); // ids

const modalityOf = (column) => model.modalities.find((modality) => modality.columns.includes(column));
const isPhoto = (column, value) => modalityOf(column)?.kind === "image" && value.includes("/");
const shortened = (value) => (value.length > MOST_LETTERS_SHOWN ? `${value.slice(0, MOST_LETTERS_SHOWN)}…` : value);
const spoken = (column, value) => (isPhoto(column, value) ? "a photo" : shortened(value) || "empty");
const hasResults = (view) => [...view.values.keys()].some((name) => modalityOf(name)?.given === false);

// Add what the history tells: each change's value before it, and the values that stand.
function followed(view) {
  const values = new Map();
  const latest = new Map();
  for (const entry of view.history) {
    entry.before = values.get(entry.name);
    entry.value === null ? values.delete(entry.name) : values.set(entry.name, entry.value);
    latest.set(entry.name, entry);
  }
  return Object.assign(view, { values, latest });
}

function inWords({ name, value, before }) {
  if (!name) return `The case was ${value}`;
  if (value === null) return `${name}: ${spoken(name, before)} was taken back`;
  if (before === undefined) return `${name}: ${spoken(name, value)}`;
  return `${name}: changed from ${spoken(name, before)} to ${spoken(name, value)}`;
}

// Saving.

function showSaving(id) {
  if (shownId() !== id) return;
  byId("screen").ariaBusy = saving.has(id);
  byId("screen").querySelectorAll("button").forEach((button) => (button.ariaDisabled = saving.has(id)));
}

// The drafts of the `spent` columns go once it is saved, unless they were typed over meanwhile.
async function save(view, cells, { spent = Object.keys(cells), said = "Saved.", ...more } = {}) {
  const { id, version } = view;
  if (saving.has(id)) return;
  const typed = spent.map((name) => [name, draftOf(id).get(name)]);
  const whose = () => shownId() !== id && [make("a", { href: linkTo(id) }, `Case ${id}`), ": "];
  saving.add(id);
  showSaving(id);
  tell("", "Saving…");
  try {
    const sent = await Promise.all(Object.entries(cells).map(async ([name, cell]) => [name, await asSent(cell)]));
    const next = await ask("bench/case", {}, { id, version, cells: Object.fromEntries(sent), ...more });
    typed.forEach(([name, cell]) => draftOf(id).get(name) === cell && draftOf(id).delete(name));
    keepDrafts();
    if (shownId() === id) showCase(next);
    tell("good", whose(), said);
  } catch (error) {
    if (error.status === 401) throw error;
    if (shownId() === id && error.case) showCase(error.case, version);
    if (shownId() === id && error.fields) markFaults(error.fields);
    tell("caution", whose(), prose(error.message));
    return error;
  } finally {
    saving.delete(id);
    showSaving(id);
  }
}

const drafted = (id, names) => Object.fromEntries([...draftOf(id)].filter(([name]) => names.includes(name)));

async function saveDetails(view, more) {
  const { ordered } = model.columns;
  const cells = drafted(view.id, [ordered, ...detailColumns()]);
  if (ordered && !(cells[ordered] ?? view.values.get(ordered))) {
    const question = "No test is ticked. The case is then decided without any, as one for which none was ordered.";
    if (!(await confirmed(question, "None was ordered"))) return;
    cells[ordered] = "none";
  }
  await save(view, cells, more);
}

// The screens.

export function showNewCase(id, similar) {
  const view = { id, version: 0, values: new Map() };
  const start = once(() => saveDetails(view, { action: "start", said: "The case is started." }));
  show(
    `There is no case ${id}`,
    make("p", {}, "Check the id. If it is right, start the case."),
    make("form", { className: "first", onsubmit: start }, detailFields(id, view.values, false), make("button", {}, "Start this case")),
    similar,
  );
}

// With `since`, it says what has changed after that version.
export function showCase(view, since = Infinity) {
  const { id, history } = followed(view);
  const typing = document.activeElement.matches(".fields [name]") && document.activeElement.name;
  const news = history.filter((entry) => entry.number > since);
  showAlarm(view.alarm);
  show(
    `Case ${id}`,
    news.length > 0 && box("caution", make("h2", { className: "first", tabIndex: -1 }, "Changed since you opened it"), historyList(news)),
    view.is_cancelled ? cancelledParts(view) : currentParts(view),
    section("History", make("details", { open: view.is_cancelled }, make("summary", {}, "Every change"), historyList(history))),
    !view.is_cancelled && make("section", {}, second("Cancel this case", () => cancel(view))),
  );
  if (draftOf(id).has(typing) && !news.length) document.getElementsByName(typing)[0]?.focus();
  showSaving(id);
}

function currentParts(view) {
  const { decision } = view;
  const awaited = view.prices.map(([name]) => name);
  const remark = decision.note.replace(/ ?It is unfinished\.$|; or, before fitting[^.]*/g, "");
  const request = ([name, price], place) => {
    const modality = model.modalities.find((other) => other.name === name);
    return section(`Measure ${name}, at a price of ${price}`, resultsForm(view, modality, place ? "" : "first"));
  };
  const details = detailFields(view.id, view.values, hasResults(view)).filter(Boolean);
  const form = make("form", { onsubmit: once(() => saveDetails(view)) }, details, make("button", { className: "second" }, "Save these"));
  return [
    !view.is_current && box("caution", lines(`Another model decided this: ${decision.model}.`), second("Decide again with this model", () => save(view, {}))),
    decision.decision === "acquire" ? remark && box("caution", prose(remark)) : verdict(view),
    decision.audit === "yes" && !view.values.has(model.columns.label) && box("caution", lines("This case was drawn for an audit. Find its true class, and enter it below.")),
    view.prices.map(request),
    results(view, model.modalities.filter(({ name }) => !awaited.includes(name))),
    details.length > 0 && section(model.columns.ordered ? "Order" : "Details", form),
    section("True outcome", outcomeForm(view)),
  ];
}

function cancelledParts(view) {
  return [
    box("caution", "This case was cancelled. It has no results, and the monitor does not count it."),
    make("section", {}, second("Restore it", () => save(view, {}, { action: "restore" })), second("Start it afresh", () => save(view, {}, { action: "start" }))),
  ];
}

async function cancel(view) {
  const question = `Cancel case ${view.id}? Its results and its outcome are taken back. You can restore it later.`;
  if (await confirmed(question, "Cancel the case")) await save(view, {}, { action: "cancel", said: "It is cancelled." });
}

function verdict(view) {
  const { decision } = view;
  const isAnswered = decision.decision === "answer";
  const isPromised = decision.promised === "yes";
  const rank = decision.rank ? ` (${decision.rank})` : "";
  const { ordered } = model.columns;
  const add = () => save(view, { [ordered]: [...orderOf(view.values.get(ordered)), `+${decision.next_modality}`].join("|") });
  return box(
    isAnswered && isPromised ? "verdict good" : "verdict caution",
    make("p", { className: "outdated" }, make("b", {}, "A correction is not saved yet, so this may change.")),
    make("h2", { className: "first", tabIndex: -1 }, isAnswered ? `Answer: ${decision.label}${rank}` : "No answer: refer it"),
    lines(
      isAnswered ? `Its probability is ${Math.min(100 * decision.probability, 99.9).toFixed(1)}%.` : WHY_NOT[decision.reason],
      !isAnswered && decision.set && `Still possible: ${listed(decision.set)}.`,
      decision.lineage,
      decision.nearest && `The nearest reference is ${decision.nearest}, at a similarity of ${decision.similarity}.`,
      make("b", {}, isPromised ? "The guarantee covers this decision." : "No guarantee covers this decision."),
      decision.note && make("span", {}, prose(decision.note)),
      `It was decided ${when(view.time)}.`,
    ),
    ordered && decision.next_modality && second(`Add ${decision.next_modality} to the order`, add),
  );
}

// Those on the route come first, in its order.
function results(view, modalities) {
  const has = (modality) => modality.columns.some((name) => view.values.has(name));
  const place = ({ name }) => view.steps.findIndex((step) => step.modality === name) + 1 || Infinity;
  const made = modalities.filter(has).sort((one, other) => place(one) - place(other) || 0);
  const roles = ["", ...Object.values(model.columns)];
  const foreign = [...view.values.keys()].filter((name) => !modalityOf(name) && !roles.includes(name));
  const unmade = modalities.filter((modality) => !has(modality)).map((modality) => folded(view, modality, "Enter"));
  return section(
    "Results",
    make("p", {}, `Spent so far: ${view.spent}.`),
    make(
      "ul",
      { className: "results" },
      made.map((modality) => result(view, modality)),
      foreign.length > 0 && make("li", {}, make("h3", {}, "For another model"), valuesOf(view, foreign)),
    ),
    unmade.length > 0 && make("details", { open: unmade.some((part) => part.open) }, make("summary", {}, "Enter a result that was not asked for"), unmade),
  );
}

function result(view, modality) {
  const entries = modality.columns.map((name) => view.latest.get(name)).filter(Boolean);
  const last = entries.reduce((one, other) => (one.number > other.number ? one : other));
  const step = view.steps.find((other) => other.modality === modality.name);
  const corrections = view.history.filter((entry) => modality.columns.includes(entry.name) && entry.before !== undefined);
  return make(
    "li",
    {},
    make("h3", {}, modality.name, " ", make("small", {}, [when(last.time), SOURCES[last.source]].filter(Boolean).join(", "))),
    valuesOf(view, modality.columns),
    lines(step?.change ?? (view.is_current && "The route did not ask for it.")),
    corrections.slice(-3).map((entry) => make("p", {}, make("small", {}, `${inWords(entry)}, ${when(entry.time)}.`))),
    folded(view, modality, "Correct"),
  );
}

function valuesOf(view, names) {
  const valueOf = (name) => {
    const value = view.values.get(name);
    if (!isPhoto(name, value)) return make("span", {}, `${name}: `, make("b", {}, shortened(value)));
    const image = make("img", { alt: `The photo ${name}`, onload: () => URL.revokeObjectURL(image.src) });
    const load = async () => (image.src = URL.createObjectURL(await (await call("bench/photo", { cell: value })).blob()));
    load().catch(() => (image.alt = `The photo ${name} cannot be shown.`));
    return image;
  };
  return make("div", { className: "values" }, names.filter((name) => view.values.has(name)).map(valueOf));
}

function folded(view, modality, verb) {
  const open = modality.columns.some((name) => draftOf(view.id).has(name));
  return make("details", { open }, make("summary", {}, `${verb} ${modality.name}`), resultsForm(view, modality, ""));
}

function resultsForm(view, modality, className) {
  const { name, kind, columns } = modality;
  const usual = (column) => (Object.hasOwn(modality.usual, column) ? modality.usual[column] : {});
  const isMark = (column) => MARKS.includes(view.values.get(column)) && !usual(column).choices?.includes(view.values.get(column));
  const filled = columns.filter((column) => view.values.has(column));
  const stored = (column) => (isMark(column) ? "" : (view.values.get(column) ?? ""));
  const withdrawn = (names) => Object.fromEntries(names.map((column) => [column, null]));
  const submit = () => {
    const cells = drafted(view.id, columns);
    if (!columns.some((column) => String(cells[column] ?? stored(column)).trim())) {
      markFaults({ [columns[0]]: "It needs a value." });
      throw new Error(`Fill in ${name}, or ${filled.length ? "take it back" : "say that it failed"}.`);
    }
    return save(view, { ...withdrawn(columns.filter(isMark)), ...cells });
  };
  const fail = async () => {
    const question = `Did ${name} fail for case ${view.id}? It is paid for, the case goes on without it, and no guarantee covers the answer.`;
    const marked = columns.find((column) => !stored(column)) ?? columns[0];
    if (await confirmed(question, `${name} failed`)) await save(view, { [marked]: "failed" });
  };
  const takeBack = async () => {
    const question = `Take back ${name} from case ${view.id}? The history keeps what it was.`;
    if (await confirmed(question, "Take it back")) await save(view, withdrawn(filled), { spent: columns, said: "It is taken back." });
  };
  return make(
    "form",
    { className, onsubmit: once(submit), ariaLabel: name },
    fields(columns.map((column) => field(view.id, column, stored(column), { kind, holds: modality.holds[column], ...usual(column) }))),
    make("button", {}, "Save the results"),
    !columns.some((column) => isMark(column) && view.values.get(column) === "failed") && second("It failed", fail),
    filled.length > 0 && second("Take back", takeBack),
  );
}

function outcomeForm(view) {
  const { label } = model.columns;
  const stored = view.values.get(label) ?? "";
  const submit = async () => {
    const outcome = (draftOf(view.id).get(label) ?? stored).trim();
    if (!outcome) throw new Error(`Choose the ${label}${stored && ", or take it back"}.`);
    const said = "The outcome is saved.";
    const refusal = await save(view, { [label]: outcome }, { said });
    if (!refusal?.fields || !model.takes_new_classes || shownId() !== view.id) return;
    const question = `${refusal.fields[label]} If it is a new class, ${model.audit ? "the next update will learn it" : "the monitor will not count this case"}.`;
    if (await confirmed(question, "It is a new class")) await save(view, { [label]: outcome }, { said, is_new_class: true });
  };
  return make(
    "form",
    { onsubmit: once(submit) },
    fields(field(view.id, label, stored, { words: `${label}, once it is known`, suggestions: model.classes })),
    make("button", { className: "second" }, "Save the outcome"),
    stored && second("Take back the outcome", () => save(view, { [label]: null }, { said: "It has no outcome now." })),
  );
}

function historyList(entries) {
  const about = (entry) => make("small", {}, ` ${[when(entry.time), SOURCES[entry.source]].filter(Boolean).join(", ")}`);
  return make("ol", { className: "history" }, entries.map((entry) => make("li", {}, `${inWords(entry)}.`, about(entry))));
}
