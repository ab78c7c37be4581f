// Keeps ticks from page to page of one list, each with the version that was ticked.
(() => {
  const PLACE = "onceproof:ticks";
  const kept = JSON.parse(sessionStorage.getItem(PLACE) ?? "{}");
  const ticks = new Map(kept.ticks);
  const save = (list) => sessionStorage.setItem(PLACE, JSON.stringify({ list, ticks: [...ticks] }));

  const report = document.querySelector("[data-untick]");
  if (report) {
    for (const key of JSON.parse(report.dataset.untick)) ticks.delete(key);
    save(kept.list);
  }
  const form = document.querySelector("form[data-ticks]");
  const total = document.getElementById("ticked");
  if (!form || !total) return;
  const list = form.getAttribute("action");
  if (kept.list !== list) ticks.clear();
  const boxes = [...form.querySelectorAll("input[data-key]")];
  const here = new Set(boxes.map((box) => box.dataset.key));
  const elsewhere = () => [...ticks].filter(([key]) => !here.has(key));

  function show() {
    for (const box of boxes) box.checked = ticks.has(box.dataset.key);
    const others = elsewhere().length;
    total.firstChild.textContent = `${ticks.size} ticked${others ? `, ${others} on other pages` : ""}.`;
    total.hidden = !ticks.size;
    save(list);
  }

  // One that has changed since it was ticked is another decision.
  for (const box of boxes) {
    if (ticks.get(box.dataset.key) !== box.value) ticks.delete(box.dataset.key);
  }
  form.addEventListener("change", ({ target }) => {
    if (!target.dataset.key) return;
    if (target.checked) ticks.set(target.dataset.key, target.value);
    else ticks.delete(target.dataset.key);
    show();
  });
  total.querySelector("button").addEventListener("click", () => {
    ticks.clear();
    show();
  });
  form.addEventListener("formdata", ({ formData }) => {
    for (const [, version] of elsewhere()) formData.append("seen", version);
  });
  show();
})();
