// Keeps a page current. Every page is whole without it.
"use strict";

const REFRESH_MS = 3000;
const WAITING_REFRESH_MS = 500;
const PATIENCE_MS = 5000;
const LOCAL_TIME = { year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", timeZoneName: "short" };

const main = document.querySelector("main");
// The deadline is by the server's clock.
const serverAheadMs = Date.parse(main.dataset.now) - Date.now();
const liveParts = [...document.querySelectorAll("[data-live]")];
const lastSent = new Map(liveParts.map((part) => [part.id, part.innerHTML]));

function tick() {
  for (const clock of document.querySelectorAll("time[data-countdown]")) {
    const left = Math.max(0, Math.floor((Date.parse(clock.dateTime) - Date.now() - serverAheadMs) / 1000));
    const days = Math.floor(left / 86400);
    const parts = [(left / 3600) % 24, (left / 60) % 60, left % 60];
    clock.textContent = (days ? `${days}d ` : "") + parts.map((n) => String(Math.floor(n)).padStart(2, "0")).join(":");
  }
}

// Spares the visitor an upload that the team's limits would refuse.
function mindLimits() {
  const form = document.getElementById("upload");
  const kind = form?.elements.mode.value === "leaderboard" ? "ranked" : "unranked";
  if (form) form.querySelector("button").disabled = !!document.querySelector(`[data-limit=${kind}]`);
}

function personalise() {
  for (const time of document.querySelectorAll("time[data-local]")) {
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, LOCAL_TIME);
  }
  for (const cell of document.querySelectorAll(".place + td.name")) {
    cell.parentElement.classList.toggle("own", cell.textContent === main.dataset.team);
  }
  document.querySelector("#offline time").textContent = new Date().toLocaleTimeString();
  mindLimits();
  tick();
}

async function refresh() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(location.href, { headers: { Accept: "text/html" }, redirect: "manual", signal });
  if (response.type === "opaqueredirect") return location.reload();
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const state = fresh.querySelector("main")?.dataset.state;
  if (response.status >= 500 || !state) throw new Error(response.statusText);
  if (state !== main.dataset.state) return location.reload();
  for (const part of liveParts) {
    const html = fresh.getElementById(part.id)?.innerHTML;
    // An unchanged part keeps its selection, focus and scroll position.
    if (html !== undefined && html !== lastSent.get(part.id)) part.innerHTML = html;
    lastSent.set(part.id, html);
  }
  personalise();
}

async function keepCurrent() {
  while (liveParts.length) {
    await new Promise((wake) => setTimeout(wake, lastSent.has("waiting") ? WAITING_REFRESH_MS : REFRESH_MS));
    if (!document.hidden) document.body.classList.toggle("is-stale", await refresh().then(() => false, () => true));
  }
}

document.addEventListener("change", mindLimits);
setInterval(tick, 250);
personalise();
keepCurrent();
