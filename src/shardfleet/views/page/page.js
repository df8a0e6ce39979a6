"use strict";
// The server draws everything. This swaps in the sections that changed, and says when they no longer come.
const main = document.querySelector("main");
const stale = document.getElementById("stale");
let drawn = new Map([...main.children].map((section) => [section.id, section.outerHTML]));
let heard = Date.now();
let trouble = "";

function swap(old, fresh) {
  const open = [...old.querySelectorAll("details[open]")].map((one) => one.id);
  const scrolled = [...old.querySelectorAll("[tabindex][id]")].map((one) => [one.id, one.scrollLeft, one.scrollTop]);
  const focused = old.contains(document.activeElement) ? document.activeElement.id : "";
  old.replaceWith(fresh);
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
  for (const [id, left, top] of scrolled) document.getElementById(id)?.scrollTo(left, top);
  document.getElementById(focused)?.focus({ preventScroll: true });
}

function show(page) {
  const sections = [...page.querySelector("main").children];
  const before = drawn;
  drawn = new Map(sections.map((section) => [section.id, section.outerHTML]));
  document.title = page.title;
  main.toggleAttribute("data-ended", page.querySelector("main").hasAttribute("data-ended"));
  if (sections.some((section) => !before.has(section.id))) return main.replaceChildren(...sections);
  const selection = getSelection();
  for (const section of sections) {
    const old = document.getElementById(section.id);
    if (before.get(section.id) === drawn.get(section.id)) continue;
    if (!selection.isCollapsed && old.contains(selection.anchorNode)) drawn.set(section.id, ""); // someone is copying
    else swap(old, section);
  }
}

function sayIfStale() {
  const seconds = Math.round((Date.now() - heard) / 1000);
  stale.hidden = !trouble && seconds < 10;
  const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  stale.textContent = stale.hidden ? "" : `Stale: this is from ${age} ago. ${trouble}`;
}

async function refresh() {
  const began = Date.now();
  try {
    const answer = await fetch(location.href, { cache: "no-store" });
    const text = await answer.text();
    const page = new DOMParser().parseFromString(text, "text/html");
    trouble = answer.ok ? (page.getElementById("problem")?.textContent ?? "") : text;
    if (!trouble) {
      show(page);
      heard = Date.now() - 1000 * Number(answer.headers.get("Age"));
    }
  } catch {
    const ended = main.hasAttribute("data-ended");
    trouble = `${ended ? "The run has ended, and the" : "The"} command that served this page is gone. `;
    trouble += "`shardfleet ui` serves it again.";
  }
  sayIfStale();
  setTimeout(refresh, trouble ? 5000 : Math.max(1000, 3 * (Date.now() - began)));
}

setTimeout(refresh, 1000);
setInterval(() => document.hidden || sayIfStale(), 1000);
