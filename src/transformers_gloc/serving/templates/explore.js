// Lets the case follow the controls without a reload. Without this script, the form and the links do the same with one.
const form = document.getElementById("controls");
const slider = document.getElementById("hour");
const HOUR = 3600e3;
// The dataset's times have no zone. Reading them as UTC keeps the browser's own summer time out of the arithmetic.
const milliseconds = (time) => Date.parse(`${time}Z`);
let latest = 0;

async function refresh() {
  const address = `/patient?${new URLSearchParams(new FormData(form))}`;
  const turn = ++latest;
  document.getElementById("case").ariaBusy = "true";
  let page = null;
  try {
    page = new DOMParser().parseFromString(await (await fetch(address)).text(), "text/html");
  } catch {
    // The browser's own page will say that the server has gone.
  }
  if (turn !== latest) return;
  const next = page?.getElementById("hour");
  if (!page?.getElementById("case") || next?.dataset.start !== slider?.dataset.start) return location.assign(address);
  document.getElementById("case").replaceWith(page.getElementById("case"));
  form.querySelector(".chips").replaceWith(page.querySelector(".chips"));
  history.replaceState(null, "", address);
}

function showHour() {
  if (!slider) return;
  slider.value = Math.round((milliseconds(form.at.value) - milliseconds(slider.dataset.start)) / HOUR);
  form.querySelector("output").value = `${slider.value} h in`;
}

slider?.addEventListener("input", () => {
  const time = Math.min(milliseconds(slider.dataset.start) + slider.value * HOUR, milliseconds(slider.dataset.end));
  form.at.value = new Date(time).toISOString().slice(0, 19);
  form.querySelector("output").value = `${slider.value} h in`;
});
slider?.addEventListener("change", refresh);

form.addEventListener("submit", (event) => {
  event.preventDefault();
  showHour();
  refresh();
});

document.addEventListener("click", (event) => {
  const point = event.target.closest("[data-at]");
  if (!point) return;
  event.preventDefault();
  form.at.value = point.dataset.at.slice(0, 19);
  showHour();
  refresh();
});
