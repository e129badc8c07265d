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

export class NoAnswer extends Error {}

export async function get(route, query) {
  // Uncached, since a browser makes requests that could share a cache entry wait for each other.
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`, { cache: "no-store" }).catch(() => {
    throw new NoAnswer();
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/**
 * A function of (query, ...stamps) that fetches the route and draws the answer, unless its arguments are those of
 * the last call. An answer that a later call has overtaken is not drawn. Without a query, it draws nothing.
 */
export function loader(route, draw) {
  let asked, latest;
  return (query, ...stamps) => {
    const key = JSON.stringify([query, stamps]);
    if (key === asked) return latest;
    const own = Promise.resolve(query && get(route, query)).then((answer) => (own === latest ? draw(answer) : latest));
    own.catch(() => own === latest && (asked = undefined));
    [asked, latest] = [key, own];
    return own;
  };
}

/** Scrolls that box alone, and only if the node is out of its view. */
export function centre(node, box) {
  const [inner, outer] = [node.getBoundingClientRect(), box.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    box.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  }
}

export const whole = (value) => Math.round(value).toLocaleString("en-US");
export const stepRange = (first, last = first) => (first === last ? whole(first) : `${whole(first)}–${whole(last)}`);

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
