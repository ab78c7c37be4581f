// Keeps what was typed through a reload, and through going back. It stays in this browser tab.
(() => {
  const place = `onceproof:drafts:${location.pathname}${location.search}`;
  const [arrival] = performance.getEntriesByType("navigation");
  if (arrival?.type === "navigate") sessionStorage.removeItem(place);
  const drafts = JSON.parse(sessionStorage.getItem(place) ?? "{}");

  for (const field of document.querySelectorAll("[data-draft]")) {
    const draft = drafts[field.dataset.draft];
    if (draft === undefined) continue;
    field.value = draft;
    if (draft) field.closest("details")?.setAttribute("open", "");
  }
  document.addEventListener("input", ({ target }) => {
    if (!target.dataset.draft) return;
    drafts[target.dataset.draft] = target.value;
    sessionStorage.setItem(place, JSON.stringify(drafts));
  });
  // A form that is sent again after going back is a new decision, and no double click.
  addEventListener("pageshow", ({ persisted }) => {
    for (const id of persisted ? document.getElementsByName("form") : []) id.value += "+";
  });
  // After a refusal the page before is the answer to a form, and the browser would send that again.
  document.querySelector("[data-back]")?.addEventListener("click", (click) => {
    if (document.referrer !== click.currentTarget.href || history.length < 2) return;
    click.preventDefault();
    history.back();
  });
})();
