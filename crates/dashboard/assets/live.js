// Keeps the page up to date. The server renders all of it; this script fetches it again and patches the differences,
// which preserves focus, selections, scroll positions and half-typed text.
"use strict";

const main = document.getElementById("main");
const button = document.getElementById("live");
const clock = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});
const offline = document.getElementById("offline");
let isPaused = false;
let readAt = new Date();

function localise(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    // Append to a log instead of replacing it, so that selected text stays selected.
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, index) => (olds[index] ? patch(olds[index], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

function followingTheLog(change) {
  const before = main.querySelector(".log");
  const wasAtEnd = !before || before.scrollHeight - before.scrollTop - before.clientHeight < 8;
  change();
  const log = main.querySelector(".log");
  if (log && wasAtEnd) log.scrollTop = log.scrollHeight;
}

function showState(state) {
  button.textContent = button.className = state;
  offline.hidden = state !== "Offline";
  offline.textContent = `The dashboard is not responding. This page was last updated at ${clock.format(readAt)}.`;
}

async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (isPaused) return;
  localise(page);
  // A row may show a different job after the patch. Keep keyboard focus on the same link.
  const link = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  followingTheLog(() => patch(main, page.getElementById("main")));
  if (link && document.activeElement.getAttribute("href") !== link) {
    main.querySelector(`a[href="${CSS.escape(link)}"]`)?.focus({ preventScroll: true });
  }
  document.title = page.title;
  readAt = new Date();
  showState("Live");
}

async function keepRefreshing() {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, Number(main.dataset.refreshMs ?? 5000)));
    if (!isPaused && !document.hidden) await refresh().catch(() => showState("Offline"));
  }
}

// Remove the token from the address, which may be copied or shown. The cookie holds it from here on.
const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);

button.hidden = false;
button.addEventListener("click", () => {
  isPaused = !isPaused;
  showState(isPaused ? "Paused" : "Live");
});
showState("Live");
localise(document);
for (const log of main.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
keepRefreshing();
