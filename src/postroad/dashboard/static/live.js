// Refreshes the elements marked data-live, and asks before a deletion. Pages also work without it.

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  else if (event.target.method === "post") event.submitter.classList.add("busy");
});

let pressed = false;
document.addEventListener("pointerdown", () => (pressed = true));
for (const end of ["pointerup", "pointercancel"]) document.addEventListener(end, () => (pressed = false));

function isInUse(part) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && part.contains(selection.anchorNode);
  return pressed || hasSelection || part.querySelector(":focus-visible, .busy");
}

function swap(part, fresh) {
  const offsets = [...part.querySelectorAll(".scrolls")].map((box) => box.scrollLeft);
  const own = part.scrollLeft;
  part.replaceWith(fresh);
  fresh.scrollLeft = own;
  fresh.querySelectorAll(".scrolls").forEach((box, at) => (box.scrollLeft = offsets[at] ?? 0));
}

async function refresh() {
  const response = await fetch(location.href, { headers: { "X-Postroad-Refresh": "1" } });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !isInUse(part) && !fresh.isEqualNode(part)) swap(part, fresh);
  }
}

// Every page has a live navigation bar and broker banner. Those alone do not justify polling.
async function keepLive() {
  while (document.querySelector("main > [data-live]:not(#broker)")) {
    await new Promise((resolve) => setTimeout(resolve, 2000));
    if (!document.hidden) {
      document.getElementById("offline").hidden = await refresh().then(() => true, () => false);
    }
  }
}

keepLive();
