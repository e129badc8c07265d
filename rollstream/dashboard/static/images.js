// The previews of the images that the model saw.

import { el, plural, whole } from "./page.js";

export function imagesView(images) {
  const shown = images?.filter(({ thumbnail }) => thumbnail.startsWith("data:image/jpeg;base64,"));
  return shown?.length > 0 && el("div.images", shown.map(({ thumbnail, width, height, tokens }, index) =>
    el("figure",
      el("img", { src: thumbnail, alt: `Image ${index + 1}` }),
      el("figcaption.muted", `${whole(width)} × ${whole(height)} · ${plural(tokens, "token")}`))));
}
