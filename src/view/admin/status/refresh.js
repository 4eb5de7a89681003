// Replaces the page with a fresh copy every two seconds, and warns when the tap does not answer.
"use strict";

const gone = document.getElementById("gone");
const paused = document.getElementById("paused");
let lastSeen = new Date();

async function refresh() {
  const response = await fetch(location.pathname, { signal: AbortSignal.timeout(5000) });
  const copy = new DOMParser().parseFromString(await response.text(), "text/html");
  const [stale, fresh] = [document, copy].map((page) => page.getElementById("live"));
  if (!fresh) throw new Error("something else answered");
  lastSeen = new Date();
  if (!paused.hidden) return;
  // The reader keeps their place in a table that is wider than the screen.
  const offsets = [...stale.querySelectorAll(".table")].map((table) => table.scrollLeft);
  stale.replaceWith(fresh);
  fresh.querySelectorAll(".table").forEach((table, at) => (table.scrollLeft = offsets[at] ?? 0));
}

async function watch() {
  try {
    if (!document.hidden && paused.hidden) {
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

// A fresh copy would take away the id that the reader is about to copy.
document.addEventListener("selectionchange", () => (paused.hidden = getSelection().isCollapsed));

setTimeout(watch, 2000);
