// Keeps the approvals up to date. Every page works without it.
"use strict";

// Long enough that a click meant for what was there before cannot land on a new card's button.
const SETTLE_MS = 700;
const RETRY_MS = 3000;

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const today = moment.toDateString() === new Date().toDateString();
    time.title = time.dateTime;
    time.textContent = moment.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
  }
}

// fetch() would need an HTML parser, which this page's policy forbids.
function load(address) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("GET", address);
    request.responseType = "document";
    request.timeout = 40000;
    request.onloadend = () => resolve(request);
    request.send();
  });
}

function settle(card) {
  const button = card.querySelector("button.primary:enabled");
  if (!button) return;
  button.disabled = true;
  setTimeout(() => (button.disabled = card.classList.contains("gone")), SETTLE_MS);
}

// A card never moves under the reader: new ones go last, and one that was decided elsewhere stays, greyed.
function update(pending, page) {
  for (const card of pending.children) {
    if (page.getElementById(card.id)) continue;
    card.classList.add("gone");
    card.querySelector(".badge").textContent = "no longer pending";
    for (const control of card.querySelectorAll("button, input")) control.disabled = true;
  }
  const latest = page.getElementById("pending");
  for (const card of [...latest.children].filter((card) => !document.getElementById(card.id))) {
    pending.append(card);
    settle(card);
  }
  pending.dataset.seen = latest.dataset.seen;
  for (const id of ["waiting", "more", "decided"]) document.getElementById(id).replaceWith(page.getElementById(id));
  showLocalTimes(document);
}

async function follow(pending) {
  const title = document.title;
  [...pending.children].forEach(settle);
  for (;;) {
    const waiting = document.getElementById("waiting");
    document.title = waiting.hidden ? title : `(${waiting.textContent}) ${title}`;
    const answer = await load(`/console/approvals?seen=${pending.dataset.seen}`);
    if (answer.status === 401) return location.reload();
    document.getElementById("offline").hidden = answer.status === 200;
    if (answer.status === 200) update(pending, answer.response);
    else await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

showLocalTimes(document);
if (document.getElementById("pending")) follow(document.getElementById("pending"));
