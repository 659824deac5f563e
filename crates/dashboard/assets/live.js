// Keeps the page current. The server writes all of it; this only fetches it again and patches what differs,
// so that focus, selections, scrolling and half-typed text stay as they are.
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
    // A log only grows, and appending keeps a selection in it.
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

function say(state) {
  button.textContent = button.className = state;
  offline.hidden = state !== "Offline";
  offline.textContent = `The dashboard does not answer. This is how things stood at ${clock.format(readAt)}.`;
}

async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (isPaused) return;
  localise(page);
  // A row may have become another job's, and the keyboard must stay on the link that it was on.
  const link = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  followingTheLog(() => patch(main, page.getElementById("main")));
  if (link && document.activeElement.getAttribute("href") !== link) {
    main.querySelector(`a[href="${CSS.escape(link)}"]`)?.focus({ preventScroll: true });
  }
  document.title = page.title;
  readAt = new Date();
  say("Live");
}

async function keepRefreshing() {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, Number(main.dataset.refreshMs ?? 5000)));
    if (!isPaused && !document.hidden) await refresh().catch(() => say("Offline"));
  }
}

// The cookie has it now, and the address may be copied or shown.
const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);

button.hidden = false;
button.addEventListener("click", () => {
  isPaused = !isPaused;
  say(isPaused ? "Paused" : "Live");
});
say("Live");
localise(document);
for (const log of main.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
keepRefreshing();
