// The form that filters the samples. It writes to the address, and is filled from it.

import { link, query } from "./address.js";
import { byId, el } from "./page.js";

const NAMES = ["text", "first", "last", "score", "at_least", "at_most"];
const form = byId("filter");
let filled, typing, editing;

const values = (given) => JSON.stringify(NAMES.map((name) => given.get(name) ?? ""));

/** The address's filter, as the server takes it. */
export function filter() {
  const score = query().get("score") ?? "";
  const given = [...query()].filter(([name, value]) => NAMES.includes(name) && name !== "score" && value);
  const scored = score === "advantage" ? [] : [score ? ["reward", score.replace(/^rewards\//, "")] : ["total", true]];
  return given.length ? [...given, ...scored] : [];
}

export function showFilter(status) {
  const scores = Object.keys(status?.metrics ?? {}).map((name) => name.match(/^(rewards\/.+)\/missing_ratio$/s)?.[1]);
  for (const value of [...scores, query().get("score")].filter(Boolean)) {
    if (![...form.score.options].some((option) => option.value === value)) {
      form.score.add(el("option", { value }, `${value.replace(/^rewards\//, "")} is`));
    }
  }
  if (values(query()) === filled) return;  // somebody may be typing
  for (const name of NAMES) form[name].value = query().get(name) ?? "";
  [filled, editing] = [values(query()), undefined];
}

/** What is typed into one field makes one entry of the browser's history. */
function submit(field) {
  typing = clearTimeout(typing);
  if (!form.reportValidity()) return;
  const given = new FormData(form);
  filled = values(given);
  location[field === editing ? "replace" : "assign"](link({ ...Object.fromEntries(given), rows: "" }, "samples"));
  editing = field;
}

form.oninput = form.onreset = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(submit, 200, target);
};
form.addEventListener("focusout", ({ target }) => {
  if (typing) submit(target);
  editing = undefined;
});
form.onsubmit = (event) => event.preventDefault();
