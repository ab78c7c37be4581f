// Keeps the page of something that moves up to date. It is changed in place, so that what a
// person has typed, opened, selected or scrolled to stays.
(() => {
  const PAUSE = 2000;
  const page = document.getElementById("page");
  const warning = document.getElementById("out-of-date");
  const followed = () => [...page.querySelectorAll("[data-follow]")];
  const openedByServer = new WeakMap();

  function patch(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    if (old.matches("textarea, select, input:not([type=hidden])")) return;
    if (old.nodeName === "DETAILS") {
      const isAsBefore = openedByServer.get(old) === fresh.open;
      openedByServer.set(old, fresh.open);
      if (isAsBefore) fresh.open = old.open;
    }
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    const left = [...old.childNodes];
    for (const child of [...fresh.childNodes]) {
      // A button never turns into another under the pointer.
      const isSame = (it) =>
        it.nodeName === child.nodeName && it.id === child.id &&
        (it.nodeName !== "BUTTON" || it.value === child.value);
      const at = child.nodeType === Node.ELEMENT_NODE ? left.findIndex(isSame)
        : left.slice(0, 1).findIndex(isSame);
      if (at < 0) {
        old.insertBefore(child, left[0] ?? null);
      } else {
        for (const gone of left.splice(0, at)) gone.remove();
        patch(left.shift(), child);
      }
    }
    for (const gone of left) gone.remove();
  }

  function noteDetails() {
    for (const each of page.querySelectorAll("details")) {
      if (!openedByServer.has(each)) openedByServer.set(each, each.open);
    }
  }

  async function update() {
    const answer = await fetch(page.dataset.live, { signal: AbortSignal.timeout(40000) });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (!answer.ok || !fresh.getElementById("page")) {
      return fresh.querySelector("#problem h2")?.textContent ?? `Flower answers ${answer.status}`;
    }
    const readBack = followed().filter((it) => it.scrollHeight - it.scrollTop > it.clientHeight + 8);
    patch(page, fresh.getElementById("page"));
    noteDetails();
    for (const each of followed()) {
      if (!readBack.includes(each)) each.scrollTop = each.scrollHeight;
    }
    return null;
  }

  async function follow() {
    if (!document.hidden) {
      const trouble = await update().catch(() => "Flower does not answer, or wants a new login");
      warning.textContent = `${trouble}. This is how it stood at ${page.dataset.readAt}.`;
      warning.hidden = !trouble;
    }
    if (page.dataset.live) setTimeout(follow, PAUSE);
  }

  noteDetails();
  for (const each of followed()) each.scrollTop = each.scrollHeight;
  if (page.dataset.live) setTimeout(follow, PAUSE);
})();
