// The list of classes. Its rows are updated in place, so that a field keeps the focus.

import { act } from "./api.js";
import { activeClasses, byId, element, isBackground, set, state, toast } from "./state.js";

const KEYED = 9;
const rows = new Map();
let isAdding = false;
let shown = "";

export function choose(number) {
  if (!number) return;
  if (number !== state.chosenClass) state.selected.clear();
  set({ chosenClass: number, tool: ["eraser", "pan"].includes(state.tool) ? "brush" : state.tool });
}

export function chooseNext(step) {
  const classes = activeClasses();
  choose(classes.at((classes.findIndex((one) => one.number === state.chosenClass) + step) % classes.length)?.number);
}

const classOf = (number) => state.server.classes.find((one) => one.number === number);

export function rename(row = rows.get(state.chosenClass)) {
  row?.name.focus();
  row?.name.select();
}

export const recolor = () => rows.get(state.chosenClass)?.color.showPicker();

/** The new name can be typed at once. No class is chosen until the server has made it. */
export async function addClass() {
  if (isAdding) return;
  const [before, made] = [state.chosenClass, act({ kind: "new-class" }).then((answer) => answer?.class)];
  if (!state.isOnline) return;
  const row = newRow(made);
  isAdding = true;
  state.chosenClass = 0;
  byId("classes").append(row.item);
  rename(row);
  const number = await made;
  isAdding = false;
  if (number) rows.set(number, row);
  else row.item.remove();
  if (number && !row.name.value) Object.assign(row.name, { value: classOf(number).name }).setSelectionRange(0, -1); // select() would take the focus.
  choose(state.chosenClass || number || before);
}

export async function deleteClass(number = state.chosenClass) {
  if (number && (await act({ kind: "class", number, deleted: true }))) toast(`“${classOf(number).name}” and its labels are set aside. Undo brings them back.`);
}

/** `known` is the class's number, or a promise of it. */
function newRow(known) {
  const key = element("button", { className: "key", ariaLabel: "Choose" });
  const color = element("input", { type: "color", ariaLabel: "Colour" });
  const name = element("input", { type: "text", maxLength: 100, ariaLabel: "Name", title: "Rename (F2)", spellcheck: false });
  const remove = element("button", { title: "Delete (Shift+Delete)", ariaLabel: "Delete" }, "✕");
  const item = element("li", {}, key, color, name, remove);
  const row = { item, key, color, name, isEdited: false, isPicking: false, changes: 0 };

  async function changeClass(changes) {
    row.changes++;
    const number = typeof known === "number" ? known : await known;
    if (number && Object.entries(changes).some(([field, value]) => value !== classOf(number)[field])) await act({ kind: "class", number, ...changes });
    row.changes--;
    showClasses();
  }

  item.onclick = async (event) => event.target !== remove && choose(await known);
  remove.onclick = async () => deleteClass(await known);
  color.oninput = () => (row.isPicking = true);
  color.onchange = color.onblur = () => {
    if (row.isPicking) changeClass({ color: color.value });
    row.isPicking = false;
  };
  name.onpointerdown = (event) => event.pointerType === "touch" && !item.matches(".chosen") && event.preventDefault();
  name.onclick = () => row.isEdited || name.select();
  name.oninput = () => (row.isEdited = true);
  name.onkeydown = (event) => {
    if (event.key === "Escape") row.isEdited = false;
    if (["Enter", "Escape"].includes(event.key) && !event.isComposing) name.blur();
  };
  name.onblur = () => {
    const typed = row.isEdited && name.value.trim();
    row.isEdited = false;
    changeClass(typed ? { name: typed } : {});
  };
  return row;
}

function showRow(row, one, place) {
  if (!row.changes && !row.isEdited && row.name.value !== one.name) row.name.value = one.name;
  if (!row.changes && !row.isPicking) row.color.value = one.color;
  row.name.size = Math.max(row.name.value.length, 4);
  row.key.textContent = place < KEYED ? String(place + 1) : "·";
  row.item.classList.toggle("chosen", one.number === state.chosenClass);
  const there = byId("classes").children[place];
  if (there !== row.item) byId("classes").insertBefore(row.item, there ?? null);
}

function deletedRow({ name, number }) {
  const restore = element("button", { onclick: () => act({ kind: "class", number, deleted: false }) }, "Restore");
  return element("li", { className: "row" }, element("p", {}, name), restore);
}

export function showClasses() {
  if (isAdding) return;
  const classes = activeClasses();
  const isActive = (number) => classes.some((one) => one.number === number);
  if (!isActive(state.chosenClass)) {
    const first = classes.find((one) => !isBackground(one)) ?? classes[0];
    if (state.chosenClass && first) toast(`The chosen class is gone. You now paint “${first.name}”.`);
    state.chosenClass = first?.number ?? 0;
  }
  for (const [number, { item }] of rows) {
    if (isActive(number)) continue;
    rows.delete(number);
    item.remove();
  }
  for (const [place, one] of classes.entries()) {
    if (!rows.has(one.number)) rows.set(one.number, newRow(one.number));
    showRow(rows.get(one.number), one, place);
  }
  if (shown === JSON.stringify(state.server.classes)) return;
  shown = JSON.stringify(state.server.classes);
  const deleted = state.server.classes.filter((one) => one.deleted);
  byId("deleted").hidden = !deleted.length;
  byId("deleted").querySelector("ul").replaceChildren(...deleted.map(deletedRow));
  byId("reclass").replaceChildren(element("option", { value: "" }, "Give a class…"), ...classes.map(({ number, name }) => element("option", { value: number }, name)));
}
