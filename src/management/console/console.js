// Every page works without this script. It keeps figures current, searches as one types, shows times in the reader's
// zone, reads charts out and remembers the theme. It never parses a user's text as markup.
"use strict";

const REFRESH_MS = 2000;
const TYPING_MS = 150;
// A long name may break after a separator that is not inside a number, or else after 24 characters.
const NAME_PART = /(?:[^\s._:/@-]|\.(?=\d)){1,24}[\s._:/@-]*|[\s._:/@-]+/gu;
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const root = document.documentElement;
let latestRefresh = 0;
let isPaused = false;

// This runs before the first paint, so the other theme never flashes.
root.dataset.theme = localStorage.getItem("theme") ?? "";
root.classList.add("scripted");

/** Changes `node` to be like `model`. Leaving alone what is the same keeps focus, selection and scrolling. */
function morph(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeName !== model.nodeName) return node.replaceWith(model);
  if (node.nodeType !== Node.ELEMENT_NODE) return void (node.nodeValue = model.nodeValue);
  const isStale = (name) => name !== "tabindex" && !model.hasAttribute(name);
  for (const name of node.getAttributeNames().filter(isStale)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const [children, models] = [[...node.childNodes], [...model.childNodes]];
  children.forEach((child, index) => (index < models.length ? morph(child, models[index]) : child.remove()));
  node.append(...models.slice(children.length));
}

/** Shows a page's times in the reader's zone, and says where its long names may break. */
function prepare(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = (time.matches(".clock") ? CLOCK : DATE).format(new Date(time.dateTime));
  }
  for (const name of page.querySelectorAll("h1, span.name, .pair b, .findings p, :is(td, dd) :is(a, code, small, .prose)")) {
    for (const text of [...name.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE && node.length > 12)) {
      text.replaceWith(...text.data.match(NAME_PART).flatMap((part) => [part, page.createElement("wbr")]));
    }
  }
}

/** Tells a link or a button from all others, wherever its row moves to. */
function identity(control) {
  if (control.closest("th")) return `heading ${control.textContent}`;
  const fields = control.form ? [...new FormData(control.form)].filter(([name]) => name !== "once") : [];
  const row = control.closest("tr")?.querySelector("a")?.getAttribute("href");
  return JSON.stringify([row, control.getAttribute("href"), control.value, fields]);
}

/** Rows are updated in place, so the focus must follow what it was on when their order changes. */
function update(part, model) {
  const focused = document.activeElement;
  const wanted = part.contains(focused) && focused.matches("a, button") ? identity(focused) : null;
  morph(part, model);
  if (wanted === null || (focused.isConnected && identity(focused) === wanted)) return;
  const same = [...part.querySelectorAll("a, button")].find((control) => identity(control) === wanted);
  // If it is gone, the next key must not act on whatever has taken its place.
  if (!same) part.tabIndex = -1;
  (same ?? part).focus({ preventScroll: true });
}

const liveParts = () => [...document.querySelectorAll("[data-live]")];

/** `trouble` says why the figures are not current. */
function showStatus(trouble) {
  const button = document.getElementById("live");
  button.hidden = liveParts().length === 0;
  button.textContent = isPaused ? "Paused" : (trouble ?? "Live");
  button.title = trouble ? "Load the page again" : isPaused ? "Resume updates" : "Pause updates";
  button.className = isPaused ? "" : trouble ? "bad" : "good";
  document.body.classList.toggle("stale", Boolean(trouble));
}

async function refresh() {
  const turn = ++latestRefresh;
  try {
    const options = { headers: { "X-Lepus-Refresh": "1" }, signal: AbortSignal.timeout(5 * REFRESH_MS) };
    const response = await fetch(location.href, options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (turn !== latestRefresh) return;
    if (page.body.classList.contains("login")) return showStatus("Logged out");
    if (!response.ok) return showStatus(page.querySelector("h1").textContent);
    prepare(page);
    for (const part of liveParts()) update(part, page.getElementById(part.id) ?? part);
    showStatus();
  } catch {
    if (turn === latestRefresh) showStatus("No answer");
  }
}

/** Waits longer after a slow answer, so that an open page is never much of the broker's work. */
async function keepCurrent() {
  const started = performance.now();
  if (!isPaused && !document.hidden && liveParts().length > 0) await refresh();
  setTimeout(keepCurrent, Math.max(REFRESH_MS, 10 * Math.min(performance.now() - started, REFRESH_MS)));
}

function searchAsOneTypes(form) {
  let timer;
  const search = () => {
    const url = new URL(location.href);
    for (const name of ["page", "queue", "exchange"]) url.searchParams.delete(name);
    for (const [name, value] of new FormData(form)) url.searchParams[value ? "set" : "delete"](name, value);
    history.replaceState(null, "", url);
    // A form for a new object follows the vhost that the list shows.
    for (const other of document.querySelectorAll("form.fields[method=post]")) other.setAttribute("action", url);
    const vhost = url.searchParams.get("vhost");
    if (vhost) for (const choice of document.querySelectorAll(".fields select[name=vhost]")) choice.value = vhost;
    refresh();
  };
  for (const kind of ["input", "submit"]) {
    form.addEventListener(kind, (event) => {
      event.preventDefault();
      clearTimeout(timer);
      timer = setTimeout(search, TYPING_MS);
    });
  }
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select")) return;
    event.preventDefault();
    form.elements.q.focus();
  });
}

function readChartsOut() {
  const readout = document.body.appendChild(document.createElement("output"));
  readout.className = "readout";
  readout.hidden = true;
  const show = (event) => {
    const step = event.target.closest?.("rect[data-time]");
    readout.hidden = !step;
    if (!step) return;
    readout.textContent = `${CLOCK.format(Number(step.dataset.time))}\n${step.dataset.values}`;
    readout.style.left = `${Math.min(event.clientX + 14, root.clientWidth - readout.offsetWidth - 4)}px`;
    readout.style.top = `${event.clientY + 14}px`;
  };
  for (const kind of ["pointermove", "pointerdown"]) document.addEventListener(kind, show);
  document.addEventListener("scroll", () => (readout.hidden = true));
}

function offerThemes(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const label = () => (button.textContent = isDark() ? "Light" : "Dark");
  button.addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    localStorage.setItem("theme", root.dataset.theme);
    label();
  });
  label();
  button.hidden = false;
}

document.addEventListener("DOMContentLoaded", () => {
  if (document.body.classList.contains("login")) return;
  prepare(document);
  readChartsOut();
  offerThemes(document.getElementById("theme"));
  document.querySelectorAll("form.search").forEach(searchAsOneTypes);
  document.getElementById("live").addEventListener("click", () => {
    if (document.body.classList.contains("stale")) return location.reload();
    isPaused = !isPaused;
    showStatus();
  });
  showStatus();
  setTimeout(keepCurrent, REFRESH_MS);

  // On a narrow screen the menu scrolls sideways.
  const current = document.querySelector(".side [aria-current]");
  if (current) current.parentElement.scrollLeft = current.offsetLeft - current.parentElement.clientWidth / 2;
});
