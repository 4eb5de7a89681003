// Brings the page up to date every two seconds, and warns when the tap does not answer.
"use strict";

const gone = document.getElementById("gone");
const paused = document.getElementById("paused");
let lastSeen = new Date();

// Changes only what differs, so that the reader keeps their focus and their place in a table.
function patch(stale, fresh) {
  if (stale.isEqualNode(fresh)) return;
  if (!stale.cloneNode().isEqualNode(fresh.cloneNode())) return stale.replaceWith(fresh);
  const [old, now] = [stale, fresh].map((node) => [...node.childNodes]);
  now.forEach((child, at) => (old[at] ? patch(old[at], child) : stale.append(child)));
  old.slice(now.length).forEach((child) => child.remove());
}

async function refresh() {
  const response = await fetch(location.pathname, { signal: AbortSignal.timeout(5000) });
  const copy = new DOMParser().parseFromString(await response.text(), "text/html");
  const [stale, fresh] = [document, copy].map((page) => page.getElementById("live"));
  if (!fresh) throw new Error("something else answered");
  if (!paused.hidden) return;
  patch(stale, fresh);
  lastSeen = new Date();
}

async function watch() {
  try {
    if (!document.hidden) {
      await refresh();
      gone.hidden = true;
    }
  } catch {
    if (gone.hidden) {
      const time = lastSeen.toLocaleTimeString();
      gone.textContent = `The tap does not answer. This is how things stood at ${time}. Still trying…`;
      gone.hidden = false;
    }
  }
  setTimeout(watch, 2000);
}

// An update would take away the id that the reader is about to copy.
document.addEventListener("selectionchange", () => (paused.hidden = getSelection().isCollapsed));

setTimeout(watch, 2000);
