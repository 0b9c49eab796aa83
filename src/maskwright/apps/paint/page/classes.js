// The list of classes.

import { act } from "./api.js";
import { activeClasses, byId, changed, element, state, toast } from "./state.js";

const KEYED = 9;
let shown = "";

export function choose(one) {
  if (!one) return;
  state.chosenClass = one.number;
  if (["eraser", "pan"].includes(state.tool)) state.tool = "brush";
  changed();
}

export function chooseNext(step) {
  const classes = activeClasses();
  choose(classes.at((classes.findIndex((one) => one.number === state.chosenClass) + step) % classes.length));
}

const chosenInput = (type) => /** @type {HTMLInputElement} */ (document.querySelector(`#classes .chosen input[type=${type}]`));

export function rename() {
  const input = chosenInput("text");
  if (!input) return;
  input.readOnly = false;
  input.focus();
  input.select();
}

export const recolor = () => chosenInput("color")?.showPicker();

export async function addClass() {
  await act("new-class");
  choose(activeClasses().at(-1));
  rename();
}

export async function deleteClass(number = state.chosenClass) {
  await act("class", { number, deleted: true });
  toast("The class and its strokes are set aside. “Deleted classes” brings them back.");
}

function nameInput(one) {
  const input = element("input", { type: "text", value: one.name, maxLength: 100, readOnly: true, ariaLabel: "Name", ondblclick: rename });
  input.onkeydown = (event) => {
    if (event.key === "Escape") input.value = one.name;
    if (["Enter", "Escape"].includes(event.key)) input.blur();
  };
  input.onblur = async () => {
    const name = input.value.trim();
    input.readOnly = true;
    if (name && name !== one.name) await act("class", { number: one.number, name });
    input.value = one.name; // If the change is refused. Otherwise the row is made anew.
  };
  return input;
}

function row(one, place) {
  const color = element("input", { type: "color", value: one.color, ariaLabel: "Colour" });
  color.onchange = () => act("class", { number: one.number, color: color.value });
  const edit = element("button", { title: "Rename (F2)", ariaLabel: "Rename", onclick: rename }, "✎");
  const remove = element("button", { title: "Delete (Shift+Delete)", ariaLabel: "Delete", onclick: () => deleteClass(one.number) }, "✕");
  const key = place < KEYED ? element("kbd", {}, String(place + 1)) : "";
  return element("li", { onpointerdown: () => choose(one) }, color, nameInput(one), edit, remove, key);
}

function deletedRow({ name, number }) {
  const restore = element("button", { onclick: () => act("class", { number, deleted: false }) }, "Restore");
  return element("li", { className: "row" }, element("p", {}, name), restore);
}

export function showClasses() {
  const classes = activeClasses();
  if (!classes.some((one) => one.number === state.chosenClass)) state.chosenClass = classes[0]?.number ?? 0;
  const isTyping = document.activeElement.matches("#classes input[type=text]:not([readonly])");
  if (shown !== JSON.stringify(state.server.classes) && !isTyping) {
    shown = JSON.stringify(state.server.classes);
    const deleted = state.server.classes.filter((one) => one.deleted);
    byId("classes").replaceChildren(...classes.map(row));
    byId("deleted").hidden = !deleted.length;
    byId("deleted").querySelector("ul").replaceChildren(...deleted.map(deletedRow));
  }
  for (const [place, item] of [...byId("classes").children].entries()) item.classList.toggle("chosen", classes[place]?.number === state.chosenClass);
}
