// Strings become text nodes and nothing else, so no text from a model or a worker is ever read as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

/** A part of a track. Both numbers are shares of the track's width. */
export function bar(className, start, length) {
  const made = element("i", className);
  made.style.left = `${100 * start}%`;
  made.style.width = `${100 * length}%`;
  return made;
}

const figures = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (seconds) => (seconds < 1 ? `${figures(+(seconds * 1000).toFixed(1))} ms` : `${figures(seconds)} s`);

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 5);
  return `${figures(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}
