// The address holds the whole view, as in #samples/12/45?text=therefore&zoom=10-20. A control only changes
// the address, and the page is drawn from it, so reloading, going back and sharing a link all give the same view.

const parts = () => location.hash.match(/^#?([^?]*)\??(.*)$/s).slice(1);

export const path = () => parts()[0];
export const query = () => new URLSearchParams(parts()[1]);

/** The present address with these changes. A value may be a list, and an empty one removes its name. */
export function link(changes, newPath = path() || "overview") {
  const changed = query();
  for (const [name, values] of Object.entries(changes)) {
    changed.delete(name);
    for (const value of [values].flat()) if (value) changed.append(name, value);
  }
  const text = String(changed).replaceAll("%2F", "/");
  return `#${newPath}${text && "?"}${text}`;
}

/** The present address with this value in, or out of, the list of that name. */
export function linkWith(name, value, wanted) {
  const others = query().getAll(name).filter((each) => each !== value);
  return link({ [name]: wanted ? [...others, value] : others });
}
