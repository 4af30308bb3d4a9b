// Keeps pages up to date, and shows times in the reader's zone. Every page works without it.
"use strict";

// Long enough that a click meant for what was there before cannot land on a button that has just come.
const SETTLE_MS = 700;
const RETRY_MS = 3000;
const OUTCOME_POLL_MS = 1000;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// fetch() would need an HTML parser, which this page's policy forbids.
function load(address, form) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open(form ? "POST" : "GET", address);
    request.responseType = "document";
    request.timeout = 40000;
    request.onloadend = () => resolve(request);
    request.send(form);
  });
}

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const year = moment.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
    const day = time.classList.contains("tick") ? { weekday: "short" } : { year, month: "short", day: "numeric", second: "2-digit" };
    time.title = time.dateTime;
    time.textContent = moment.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
  }
  for (const tip of root.querySelectorAll("title[data-time]")) {
    tip.textContent = tip.textContent.replace(tip.dataset.time, new Date(tip.dataset.time).toLocaleString());
  }
}

function useLocalTimesInFilters() {
  for (const field of document.querySelectorAll("input[type=datetime-local]")) {
    // The default is read, because going back restores the value that was already converted.
    const moment = new Date(`${field.defaultValue}Z`);
    if (field.defaultValue) field.value = new Date(moment - moment.getTimezoneOffset() * 60000).toISOString().slice(0, 16);
    field.form.addEventListener("formdata", ({ formData }) => {
      if (field.value) formData.set(field.name, new Date(field.value).toISOString());
    });
  }
  for (const label of document.querySelectorAll(".zone")) label.hidden = true;
  for (const link of document.querySelectorAll("a[data-days-ago]")) {
    const now = new Date();
    const midnight = (ago) => new Date(now.getFullYear(), now.getMonth(), now.getDate() - ago).toISOString();
    const address = new URL(link.href);
    address.searchParams.set("since", midnight(link.dataset.daysAgo));
    address.searchParams.set("until", midnight(link.dataset.daysAgo - 1));
    link.href = address;
  }
  for (const link of document.querySelectorAll(".chips.times a")) {
    const [own, shown] = [link, location].map(({ search }) => new URLSearchParams(search));
    if (["since", "until"].every((name) => (own.get(name) || "") === (shown.get(name) || ""))) link.ariaCurrent = "true";
  }
}

// Says whether the answer is a page that can be used.
function isAnswered(answer) {
  if ([401, 404].includes(answer.status)) location.reload();
  document.getElementById("offline").hidden = answer.status === 200;
  return answer.status === 200;
}

// Replaces the live part of the page, but not under someone who is pressing, selecting or reading back in it.
async function refresh() {
  for (let live; (live = document.getElementById("live"))?.dataset.refresh; ) {
    await pause(live.dataset.refresh);
    if (document.hidden) continue;
    const answer = await load(location.href);
    const isReadingBack = [...live.querySelectorAll(".terminal")].some((pane) => pane.scrollTop < -1);
    const isInUse = isReadingBack || live.querySelector(":active, details[open]") || !getSelection().isCollapsed;
    if (!isAnswered(answer) || isInUse) continue;
    const focused = live.contains(document.activeElement) && document.activeElement.getAttribute("href");
    for (const id of ["waiting", "live"]) document.getElementById(id)?.replaceWith(answer.response.getElementById(id));
    live = document.getElementById("live");
    if (focused) live.querySelector(`a[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
    showLocalTimes(live);
  }
}

function settle(card) {
  const controls = card.querySelector("fieldset");
  if (!controls) return;
  controls.disabled = true;
  clearTimeout(card.settling);
  card.settling = setTimeout(() => (controls.disabled = false), SETTLE_MS);
}

// Makes a change to the page, after which no card that came or moved can be decided for a moment.
function changeCards(change) {
  const places = () => new Map([...document.querySelectorAll(".approval")].map((card) => [card, card.getBoundingClientRect().bottom]));
  const before = places();
  change();
  showLocalTimes(document);
  for (const [card, place] of places()) if (!(Math.abs(before.get(card) - place) < 2)) settle(card);
}

// A card that is no longer pending keeps its place, and says what became of it until its run has ended.
async function followDecision(card) {
  if (card.classList.contains("gone")) return;
  card.classList.add("gone");
  card.style.minHeight = `${card.offsetHeight}px`;
  card.querySelector("form")?.setAttribute("inert", "");
  for (;;) {
    const answer = await load(`/console/approvals/${card.id}`);
    if ([401, 404].includes(answer.status)) return;
    if (answer.status === 200) {
      changeCards(() => {
        for (const part of [".status", ".decision"]) card.querySelector(part).replaceWith(answer.response.querySelector(part));
      });
      if (card.querySelector(".decision.final")) return refreshDecided();
    }
    await pause(answer.status === 200 ? OUTCOME_POLL_MS : RETRY_MS);
  }
}

async function refreshDecided() {
  const answer = await load("/console/approvals");
  if (answer.status === 200) changeCards(() => document.getElementById("decided")?.replaceWith(answer.response.getElementById("decided")));
}

// The page is not loaded again, since the next card would then come up under the pointer.
async function decide(event) {
  event.preventDefault();
  const form = event.target;
  const card = form.closest(".approval");
  const fields = new URLSearchParams(new FormData(form, event.submitter));
  form.inert = true;
  const answer = await load(form.action, fields);
  if ([200, 409].includes(answer.status)) return followDecision(card);
  form.inert = false;
  showHint(form, answer.response?.querySelector("[role=alert]")?.textContent ?? "The server did not answer. Try again.");
}

function showHint(form, words) {
  const hint = form.querySelector(".hint");
  hint.textContent = words;
  hint.classList.add("warning");
}

async function followPending(pending) {
  const title = document.title;
  for (;;) {
    const waiting = document.getElementById("waiting");
    document.title = waiting.hidden ? title : `(${waiting.textContent}) ${title}`;
    const answer = await load(`/console/approvals?seen=${pending.dataset.seen}`);
    if (!isAnswered(answer)) {
      await pause(RETRY_MS);
      continue;
    }
    const page = answer.response;
    const latest = page.getElementById("pending");
    for (const card of pending.children) if (!page.getElementById(card.id)) followDecision(card);
    changeCards(() => {
      pending.append(...[...latest.children].filter((card) => !document.getElementById(card.id)));
      for (const id of ["waiting", "more", "decided"]) document.getElementById(id).replaceWith(page.getElementById(id));
    });
    pending.dataset.seen = latest.dataset.seen;
  }
}

document.addEventListener("submit", (event) => {
  if (event.target.matches(".decide")) decide(event);
  // A second click would ask again for what the first has just removed.
  if (event.target.matches(".confirm")) event.target.inert = true;
});
addEventListener("pageshow", () => document.querySelector(".confirm")?.removeAttribute("inert"));
document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target.name === "reason") showHint(target.form, "Enter decides nothing. Press Deny or Approve.");
});
document.addEventListener("change", ({ target }) => {
  if (target.matches(".filter select")) target.form.requestSubmit();
});

showLocalTimes(document);
useLocalTimesInFilters();
document.querySelectorAll(".approval").forEach(settle);
refresh();
if (document.getElementById("pending")) followPending(document.getElementById("pending"));
