// Keeps a page current. Every page is whole without it.
"use strict";

const REFRESH_MS = 3000;
const WAITING_REFRESH_MS = 500;
// The deadline is by the server's clock.
const serverAheadMs = Date.parse(document.querySelector("main").dataset.now) - Date.now();
const lastSent = new Map();

function tick() {
  for (const clock of document.querySelectorAll("time[data-countdown]")) {
    const left = Math.max(0, Math.floor((Date.parse(clock.dateTime) - Date.now() - serverAheadMs) / 1000));
    const days = Math.floor(left / 86400);
    const parts = [(left / 3600) % 24, (left / 60) % 60, left % 60];
    clock.textContent = (days ? `${days}d ` : "") + parts.map((n) => String(Math.floor(n)).padStart(2, "0")).join(":");
  }
}

function markOwnTeam() {
  const { team } = document.querySelector("main").dataset;
  for (const cell of document.querySelectorAll("td.name")) {
    cell.parentElement.classList.toggle("own", cell.textContent === team && !!cell.parentElement.querySelector(".place"));
  }
}

async function refresh() {
  const response = await fetch(location.href, { headers: { Accept: "text/html" } });
  if (response.redirected) return location.replace(response.url);
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const html = fresh.getElementById(part.id)?.innerHTML;
    // An unchanged part keeps its selection, focus and scroll position.
    if (html !== undefined && html !== lastSent.get(part.id)) part.innerHTML = html;
    lastSent.set(part.id, html);
  }
  tick();
  markOwnTeam();
}

async function keepCurrent() {
  const notice = document.getElementById("offline");
  for (const part of document.querySelectorAll("[data-live]")) lastSent.set(part.id, part.innerHTML);
  markOwnTeam();
  while (lastSent.size) {
    await new Promise((wake) => setTimeout(wake, lastSent.has("waiting") ? WAITING_REFRESH_MS : REFRESH_MS));
    if (!document.hidden) notice.hidden = await refresh().then(() => true, () => false);
  }
}

setInterval(tick, 250);
keepCurrent();
