// Asks before an action, and sends it. The question is a copy that no refresh touches, so the etag
// in it is that of the page which its reader saw.
"use strict";

const dialog = document.getElementById("question");
const done = document.getElementById("done");

function ask({ action, arm }) {
  const form = document.querySelector(`main [data-question=${action}]`).cloneNode(true);
  form.hidden = false;
  form.querySelector("h2").id = "asked";
  if (arm && form.elements.arm) form.elements.arm.value = arm;
  done.textContent = "";
  dialog.replaceChildren(form);
  dialog.showModal();
  form.elements.percent?.select();
}

// Gives the reason if it was not done, and whether trying again could help.
async function send(form) {
  try {
    const response = await request(`action?${new URLSearchParams(new FormData(form))}`, "POST");
    if (response.status === 204) return {};
    if ([401, 403].includes(response.status)) return { problem: "Only an admin may do this." };
    if (response.status === 409) {
      const problem = "The experiment has changed meanwhile. Close this, and look at it again.";
      return { problem, isFinal: true };
    }
    if (response.status === 400) return { problem: await response.text() };
  } catch {} // as for any other status
  return { problem: "The service did not answer. Try again; it will not be done twice." };
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.action) ask(button.dataset);
  if (button?.value === "cancel") dialog.close();
});

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  const { problem, isFinal } = await send(form);
  form.ariaBusy = "false";
  refreshIn(0);
  form.querySelector(".problem").textContent = problem ?? "";
  if (isFinal) {
    form.querySelector("[value=cancel]").focus();
    form.querySelector(".primary").disabled = true;
  }
  const isShown = form.isConnected && dialog.open; // or its reader did not wait
  if (isShown && !problem) dialog.close();
  if (!isShown || !problem) done.textContent = problem ?? "Done.";
  if (!problem) setTimeout(() => done.textContent === "Done." && (done.textContent = ""), 4000);
});
