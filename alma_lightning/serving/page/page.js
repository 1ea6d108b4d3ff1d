// The page for the bench: its first screen, and the way between screens.
import { showCase, showNewCase } from "./case.js";
import { ask, box, byId, call, complain, fields, lines, linkTo, listed, make, model, once } from "./parts.js";
import { second, section, show, showAlarm, shownId, tell, when } from "./parts.js";

const ALARM_EVERY_MS = 15000;
const LISTS = { open: "Open", due: "Audits and referrals with no outcome", lacking: "Closed, with no outcome yet", closed: "All closed", cancelled: "Cancelled" };
const STATES = { holds: ["No sign of failure", "good"], alarm: ["Alarm", "caution"], unknown: ["Not known yet", ""] };

const labelled = (words, input) => make("div", {}, make("label", { htmlFor: input.id }, words), input);

function showToken() {
  if (localStorage.getItem("token")) tell("caution", "That token is not the service's.");
  const input = make("input", { id: "token", type: "password", required: true, pattern: "[ -~]+" });
  const submit = () => {
    localStorage.setItem("token", input.value.trim());
    return route();
  };
  const form = make("form", { className: "first", onsubmit: once(submit) }, fields(labelled("Token", input)), make("button", {}, "Go on"));
  show("This service needs its token", make("p", {}, "It is in the link that the service printed, and in the file beside its log."), form);
}

function stateOf(found) {
  if (found.is_cancelled) return "Cancelled";
  if (found.audit === "yes" && !found.outcome) return `${found.label || "No answer"}; audit: find its true class`;
  if (found.decision === "acquire") return `Measure ${listed(found.next_modality)}`;
  return `${found.label || "No answer"}${found.outcome && `; outcome ${found.outcome}`}`;
}

// A list that grows by a page at each press of its button.
async function caseList(query) {
  const list = make("ul", { className: "cases" });
  let before = {};
  const turn = async () => {
    const { cases, has_more } = await ask("bench/cases", { ...query, ...before });
    const parts = (found) => [make("b", {}, found.id), make("span", {}, stateOf(found)), make("small", {}, when(found.time))];
    const links = cases.map((found) => make("a", { href: linkTo(found.id) }, parts(found)));
    list.append(...links.map((link) => make("li", {}, link)));
    before = { before: cases.at(-1)?.number };
    older.hidden = !has_more;
    return links[0];
  };
  const older = second("Show older ones", async () => (await turn())?.focus());
  return (await turn()) && make("div", {}, list, older);
}

async function casesSection() {
  const choice = make("select", { id: "which" }, Object.entries(LISTS).map(([value, words]) => make("option", { value }, words)));
  const search = make("input", { id: "search", type: "search", autocomplete: "off" });
  const found = make("div", {});
  let asked = 0;
  const fill = async () => {
    const number = ++asked;
    const list = await caseList(search.value.trim() ? { which: "found", search: search.value.trim() } : { which: choice.value });
    if (number === asked) found.replaceChildren(list ?? make("p", {}, "None."));
  };
  choice.value = sessionStorage.getItem("list") ?? "open";
  choice.onchange = () => {
    sessionStorage.setItem("list", choice.value);
    search.value = "";
    fill().catch(complain);
  };
  search.oninput = () => fill().catch(complain);
  await fill();
  return section("Find a case", fields(labelled("Show", choice), labelled("Search all ids", search)), found);
}

function monitorSection(monitor) {
  const [state, tone] = STATES[monitor.status];
  const check = async () => {
    tell("", "Checking…");
    part.replaceWith(monitorSection(await ask("monitor")));
    tell("");
    await followAlarm();
  };
  const age = monitor.time ? `That was ${when(monitor.time)}, and the log has grown since. ` : "";
  const part = section(
    "Monitor",
    box(tone, make("b", {}, state), lines(monitor.summary, monitor.warnings)),
    !monitor.current && [make("p", {}, `${age}A large log takes a while to check.`), second("Check now", check)],
  );
  return part;
}

async function download(name, query) {
  const href = URL.createObjectURL(await (await call("log", query)).blob());
  make("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

async function home() {
  const [cases, monitor, due] = await Promise.all([casesSection(), ask("monitor", { quick: true }), model.audit && caseList({ which: "due" })]);
  const outcomes = due && section("Outcomes to find", make("p", {}, "These are audits and referrals. An audit that gets no outcome counts as wrong."), due);
  const id = make("input", { id: "case", required: true, maxLength: 200, autocomplete: "off", pattern: ".*\\S.*" });
  const open = once(() => (location.hash = linkTo(id.value.trim())));
  const downloads = [
    second("Download the decisions", () => download("decisions.csv", { decisions: true })),
    second("Download the results and outcomes", () => download("log.csv", {})),
  ];
  const form = make("form", { className: "first", onsubmit: open }, fields(labelled("Case id", id)), make("button", {}, "Open or start"));
  return () => show("Cases", form, cases, outcomes, monitorSection(monitor), section("Log", downloads));
}

async function oneCase(id) {
  try {
    const view = await ask("bench/case", { id });
    return () => showCase(view);
  } catch (error) {
    if (error.status !== 404) throw error;
    const similar = await caseList({ which: "found", search: id.length > 2 ? id.slice(0, -1) : id });
    return () => showNewCase(id, similar && section("Cases with a similar id", similar));
  }
}

async function followAlarm() {
  const { alarm } = await ask("bench/alarm");
  showAlarm(alarm);
  return alarm;
}

// A screen that comes late is not drawn over a later one.
async function route() {
  const id = shownId();
  tell("");
  Object.assign(model, await ask("model"));
  byId("promise").textContent = `Model ${model.model}. ${model.promise}`;
  const draw = await (id ? oneCase(id) : home());
  await followAlarm();
  if (id === shownId()) draw();
}

async function watch() {
  const wasQuiet = byId("alarm").hidden;
  if ((await followAlarm()) && wasQuiet && shownId()) await route();
}

const token = new URLSearchParams(location.search).get("token");
if (token) {
  localStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname + location.hash);
}
addEventListener("needs-token", showToken);
addEventListener("hashchange", () => route().catch(complain));
byId("home").onclick = () => location.hash || route().catch(complain);
setInterval(() => watch().catch(() => {}), ALARM_EVERY_MS); // the next press of a button tells of a service that is down
route().catch(complain);
