// A case's fields. What is typed stays as a draft of its case until it is saved, whatever is drawn meanwhile.
import { fields, make, model } from "./parts.js";

const MOST_SUGGESTIONS = 200;
const LONG_KINDS = ["text", "dna", "array"];
const LARGE_PHOTO = { bytes: 8e6, side: 4100 };
const SHRUNK_SIDE = 2048;
const drafts = new Map(JSON.parse(sessionStorage.getItem("drafts") ?? "[]").map(([id, cells]) => [id, new Map(cells)]));
let serial = 0;

export const draftOf = (id) => drafts.get(id) ?? drafts.set(id, new Map()).get(id);

// Text outlives a reload of the tab. A chosen file cannot.
export function keepDrafts() {
  const texts = [...drafts].map(([id, cells]) => [id, [...cells].filter(([, cell]) => !(cell instanceof File))]);
  sessionStorage.setItem("drafts", JSON.stringify(texts.filter(([, cells]) => cells.length)));
}

function menu(choices) {
  return make("select", {}, [...new Set(["", ...choices])].map((choice) => make("option", { value: choice }, choice)));
}

// The list holds only what fits the letters so far, since there may be thousands.
function suggesting(input, names) {
  const list = make("datalist", { id: `list-${serial++}` });
  const fill = () => {
    const fitting = names.filter((name) => name.toLowerCase().includes(input.value.trim().toLowerCase()));
    list.replaceChildren(...fitting.slice(0, MOST_SUGGESTIONS).map((value) => make("option", { value })));
  };
  input.setAttribute("list", list.id);
  input.addEventListener("input", fill);
  fill();
  return list;
}

function inputFor({ kind, holds = "", choices, range }, values) {
  if (kind === "image") return make("input", { type: "file", accept: "image/*" });
  if (LONG_KINDS.includes(kind)) return make("textarea", { rows: 4, spellcheck: false });
  if (choices) return menu([...choices, ...values]);
  const [, unit = ""] = holds.match(/^numbers in( .*)/) ?? [];
  const placeholder = range ? `${range.map((end) => Number(end.toPrecision(3))).join(" to ")}${unit}` : "";
  return make("input", { placeholder, autocomplete: "off" });
}

// `stored` is what the field shows without a draft.
export function field(id, name, stored, about = {}) {
  const draft = draftOf(id);
  const value = draft.get(name) ?? stored;
  const input = Object.assign(inputFor(about, [stored, value]), { name, id: `field-${serial++}` });
  if (input.type !== "file") input.value = value;
  else if (value instanceof File) {
    const chosen = new DataTransfer();
    chosen.items.add(value);
    input.files = chosen.files;
  }
  input.classList.toggle("unsaved", draft.has(name));
  input.oninput = () => {
    const cell = input.type === "file" ? (input.files[0] ?? stored) : input.value;
    cell === stored ? draft.delete(name) : draft.set(name, cell);
    input.classList.toggle("unsaved", draft.has(name));
    keepDrafts();
  };
  const className = about.kind && !["table", "geo"].includes(about.kind) ? "wide" : "";
  const label = make("label", { htmlFor: input.id }, about.words ?? name);
  return make("div", { className }, label, input, about.suggestions && suggesting(input, about.suggestions));
}

export function markFaults(faults) {
  document.querySelectorAll(".fault").forEach((note) => note.remove());
  const inputs = [...document.querySelectorAll(".fields [name]")];
  for (const input of inputs) {
    input.ariaInvalid = Object.hasOwn(faults, input.name);
    if (input.ariaInvalid !== "true") continue;
    input.after(make("span", { className: "fault", id: `${input.id}-fault` }, faults[input.name]));
    input.setAttribute("aria-describedby", `${input.id}-fault`);
  }
  inputs.find((input) => input.ariaInvalid === "true")?.focus();
}

async function shrunk(file) {
  const picture = await createImageBitmap(file).catch(() => null); // the service reads more formats than a browser
  const side = picture ? Math.max(picture.width, picture.height) : 0;
  if (!picture || (side <= LARGE_PHOTO.side && file.size <= LARGE_PHOTO.bytes)) return file;
  const scale = Math.min(SHRUNK_SIDE / side, 1);
  const canvas = new OffscreenCanvas(Math.ceil(picture.width * scale), Math.ceil(picture.height * scale));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.95 });
}

export async function asSent(cell) {
  if (!(cell instanceof File)) return cell;
  const photo = await shrunk(cell);
  return new Promise((resolve, reject) => {
    const onerror = () => reject(new Error(`${cell.name} cannot be read. Choose it again.`));
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror });
    reader.readAsDataURL(photo);
  });
}

// The columns that are no measurement: the stratum, the group and the date.
export function detailColumns() {
  const { id, strata, group, date } = model.columns;
  const measured = model.modalities.flatMap((modality) => modality.columns);
  return [...new Set([strata, group, date])].filter((name) => name && name !== id && !measured.includes(name));
}

export const orderOf = (cell) => (cell && cell !== "none" ? cell.split("|") : []);

// A test that is ticked once results are known gets a plus, since no guarantee covers it.
function orderField(id, stored, hasResults) {
  const { ordered } = model.columns;
  const before = orderOf(stored);
  const ticked = orderOf(draftOf(id).get(ordered) ?? stored);
  const spelt = (name) => before.find((part) => [name, `+${name}`].includes(part)) ?? (hasResults ? `+${name}` : name);
  const tests = model.modalities.filter((modality) => !modality.given).map(({ name }) => name);
  const oninput = () => {
    draftOf(id).set(ordered, boxes.filter((box) => box.checked).map((box) => spelt(box.value)).join("|"));
    keepDrafts();
  };
  const isTicked = (name) => ticked.includes(name) || ticked.includes(`+${name}`);
  const boxes = tests.map((value) => make("input", { type: "checkbox", value, checked: isTicked(value), oninput }));
  const words = (name) => (before.includes(`+${name}`) ? `${name} (added)` : name);
  return make("fieldset", {}, make("legend", {}, "Ordered"), boxes.map((box) => make("label", {}, box, words(box.value))));
}

export function detailFields(id, values, hasResults) {
  const { ordered, strata } = model.columns;
  const about = (name) => (name === strata ? { choices: model.strata } : {});
  return [
    ordered && orderField(id, values.get(ordered) ?? "", hasResults),
    detailColumns().length > 0 && fields(detailColumns().map((name) => field(id, name, values.get(name) ?? "", about(name)))),
  ];
}
