// What every part of the page uses. Text enters the page only as text nodes, through `el`.

export const byId = (id) => document.getElementById(id);

/** el("div.card.wide", {title: "…"}, child, "text", [more]); the properties may be left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Replaces the children only if they differ, so that a selection or an open traceback survives a refresh. */
export function fill(node, ...children) {
  const fresh = el("div", ...children);
  if (node.shown !== fresh.innerHTML) {
    node.shown = fresh.innerHTML;
    node.replaceChildren(...fresh.childNodes);
  }
}

export async function get(route, query = []) {
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Like `get`, but an answer that a later request has overtaken comes back undefined. */
export function latestOnly(route) {
  let asked = 0;
  return async (query) => {
    const own = ++asked;
    const answer = await get(route, query);
    return own === asked ? answer : undefined;
  };
}

export const whole = (value) => Math.round(value).toLocaleString("en-US");

export function figure(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace(".0e", "e");
  return size >= 100 ? whole(value) : String(Number(value.toPrecision(3)));
}

export function duration(seconds) {
  for (const [unit, size] of [["days", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${whole(seconds / size)} ${unit}`;
  }
  return `${seconds < 10 ? Number(Math.max(0, seconds).toPrecision(2)) : whole(seconds)} s`;
}

export const plural = (count, word) => `${whole(count)} ${word}${count === 1 ? "" : "s"}`;
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Our own messages mark commands with backticks. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? el("code", part) : part));

export const empty = (title, ...detail) => el("div.empty", el("h2", title), el("p", detail));
