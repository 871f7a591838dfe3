// Every page works without this script. It keeps figures current, searches as one types, shows times in the reader's
// zone and remembers the theme. It makes no markup from text: all that it inserts was rendered by the server.
"use strict";

const REFRESH_MS = 2000;
const TYPING_MS = 150;
const root = document.documentElement;
let latestRefresh = 0;
let isPaused = false;

// This runs before the first paint, so the other theme never flashes.
root.dataset.theme = localStorage.getItem("theme") ?? "";

/** Changes `node` to be like `model`. Leaving alone what is the same keeps focus, selection and scrolling. */
function morph(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeName !== model.nodeName) return node.replaceWith(model);
  if (node.nodeType !== Node.ELEMENT_NODE) return void (node.nodeValue = model.nodeValue);
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const [children, models] = [[...node.childNodes], [...model.childNodes]];
  children.forEach((child, index) => (index < models.length ? morph(child, models[index]) : child.remove()));
  node.append(...models.slice(children.length));
}

function localiseTimes(page) {
  const format = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
  for (const time of page.querySelectorAll("time")) time.textContent = format.format(new Date(time.dateTime));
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
    localiseTimes(page);
    for (const part of liveParts()) morph(part, page.getElementById(part.id) ?? part);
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
  localiseTimes(document);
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
