// Keeps the page current by fetching it again, and says so when that fails.
"use strict";

const REFRESH_MS = 3000;
const PATIENCE_MS = 15000;
const TYPING_MS = 200;

let timer;
let shownView = viewOf(document.querySelector("[data-version]")?.dataset.version);
let latest = new AbortController();

function refreshIn(delayMs) {
  latest.abort();
  clearTimeout(timer);
  timer = setTimeout(refresh, delayMs);
}

async function refresh() {
  if (document.hidden) return;
  const attempt = (latest = new AbortController());
  const { page, problem } = await fetchPage(attempt.signal);
  if (attempt.signal.aborted) return;
  refreshIn(REFRESH_MS);
  if (page) show(page);
  markStale(problem);
}

// Gives either a page to show, or the reason to keep the present one.
async function fetchPage(cancelled) {
  let response, page;
  try {
    response = await request(location.search, "GET", cancelled);
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return { problem: "The service is not answering" };
  }
  if ([401, 403].includes(response.status)) {
    return { problem: "Your token is no longer accepted; reload the page to give another" };
  }
  if (!page.getElementById("outage")) return { problem: "The service is not answering" }; // a proxy
  if (response.status === 503 && !document.getElementById("problem")) {
    return { problem: page.querySelector("h1").textContent };
  }
  return { page };
}

// The header shows that this page sent it, and keeps a refusal from opening a password box.
function request(relative, method, ...cancellers) {
  const signal = AbortSignal.any([...cancellers, AbortSignal.timeout(PATIENCE_MS)]);
  return fetch(address(relative), { method, headers: { "X-Requested-With": "fetch" }, signal });
}

// Built from parts, since fetch refuses an address that holds a name and password.
function address(relative) {
  return new URL(relative, location.origin + location.pathname);
}

function show(page) {
  const focused = document.activeElement;
  showLocalTimes(page);
  document.title = page.title;
  const restore = holdStill(page);
  for (const part of ["#updated", "main"]) {
    patch(document.querySelector(part), page.querySelector(part));
  }
  if (document.activeElement !== focused) {
    (focused.isConnected ? focused : document.querySelector("h1")).focus({ preventScroll: true });
  }
  drawCharts();
  restore();
}

// New figures move nothing that the reader is looking at. Until the experiment is changed or
// searched, its rows keep their order, and neither they nor the verdict shrink. Gives what to do
// once the page is patched.
function holdStill(page) {
  const version = page.querySelector("[data-version]")?.dataset.version;
  const previous = shownView;
  shownView = viewOf(version);
  if (!version || shownView !== previous) return () => {};
  page.querySelectorAll("tbody").forEach(keepOrder);

  const parts = [...document.querySelectorAll("main > *, main tr[id]")];
  const boxes = new Map(parts.map((part) => [part, part.getBoundingClientRect()]));
  const isMark = (part) => part.offsetHeight && boxes.get(part).top >= 0 && !part.matches(".pinned");
  return () => {
    boxes.forEach((box, part) => part.style.setProperty("--held", `${box.height}px`));
    const mark = scrollY && parts.find(isMark);
    if (mark) scrollBy(0, mark.getBoundingClientRect().top - boxes.get(mark).top);
  };
}

function viewOf(version) {
  return `${version} ${location.search} ${innerWidth}`;
}

// Rows that are shown stay where they are, and new ones take the places that are left.
function keepOrder(body) {
  const rows = [...body.rows];
  const places = rows.map((row) => document.getElementById(row.id)?.sectionRowIndex);
  const newcomers = rows.filter((_, at) => places[at] === undefined);
  const count = Math.max(rows.length, ...places.map((place) => (place ?? 0) + 1));
  const inOrder = Array.from({ length: count }, (_, place) => {
    return rows[places.indexOf(place)] ?? newcomers.shift();
  });
  body.replaceChildren(...inOrder.filter(Boolean));
}

// Updates a part of the page in place, so that scrolling, focus and typed text survive.
function patch(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName) {
    shown.replaceWith(fresh);
  } else if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
  } else if (shown.matches(".chart")) {
    shown.dataset.chart = fresh.dataset.chart; // the rest of it is plotly's
  } else {
    patchAttributes(shown, fresh);
    patchChildren(shown, fresh);
  }
}

function patchAttributes(shown, fresh) {
  for (const name of shown.getAttributeNames()) {
    const isTheReaders = name === "open";
    if (!fresh.hasAttribute(name) && !isTheReaders) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
}

function patchChildren(shown, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((child, position) => {
    const present = shown.childNodes[position] ?? null;
    // A node with an id, such as a row, is followed when it moves; others go by position.
    const twin = child.id ? shown.children.namedItem(child.id) : present?.id ? null : present;
    if (!twin || twin !== present) shown.insertBefore(twin ?? child, present);
    if (twin) patch(twin, child);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

function markStale(problem) {
  const outage = document.getElementById("outage");
  const time = document.querySelector("#updated time")?.textContent;
  const figures = time ? ` These figures are stale: they are from ${time}.` : "";
  const text = problem ? `${problem}.${figures} This page keeps trying.` : "";
  if (outage.textContent !== text) outage.textContent = text; // or screen readers repeat it
  outage.hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
}

function showLocalTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    const style = { dateStyle: "medium", timeStyle: time.matches(".rough") ? "short" : "medium" };
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, style);
  }
}

// Each page and filter is a step for Back. So is a search, however many keys it takes.
function go(query, { isSearch = false, delayMs = 0 } = {}) {
  const isSameStep = query === location.search || (isSearch && history.state?.isSearch);
  history[isSameStep ? "replaceState" : "pushState"]({ isSearch }, "", address(query));
  refreshIn(delayMs);
}

function search(delayMs) {
  const query = new URLSearchParams(location.search);
  query.set("q", document.getElementById("search").value);
  query.delete("page");
  go(`?${query}`, { isSearch: true, delayMs });
}

const main = document.querySelector("main");
main.addEventListener("input", () => search(TYPING_MS));
main.addEventListener("submit", (event) => {
  event.preventDefault();
  search(0);
});
main.addEventListener("click", (event) => {
  const link = event.target.closest(".pager a, .filter a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.search);
  link.closest("section")?.scrollIntoView();
});
addEventListener("popstate", () => {
  const box = document.getElementById("search");
  if (box) box.value = new URLSearchParams(location.search).get("q") ?? "";
  refreshIn(0);
});
document.addEventListener("visibilitychange", () => refreshIn(0));

showLocalTimes(document);
drawCharts();
refreshIn(REFRESH_MS);
