// Keeps the elements marked data-live up to date, and asks before a deletion. Pages also work without it.

const INTERVAL = 2000;
const TIMEOUT = 30000;

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  else if (event.target.method === "post") event.submitter.classList.add("busy");
});

// On the map, pointing at an app or an event highlights its links.
for (const type of ["pointerover", "focusin"]) {
  document.addEventListener(type, (event) => {
    const box = event.target.closest(".diagram a")?.dataset ?? {};
    for (const link of document.querySelectorAll(".diagram path")) {
      link.classList.toggle("lit", link.dataset.app === box.app || link.dataset.event === box.event);
    }
  });
}

let pressed = false;
document.addEventListener("pointerdown", () => (pressed = true));
for (const end of ["pointerup", "pointercancel", "contextmenu"]) document.addEventListener(end, () => (pressed = false));

// A row or a line is held back whole while text in it is selected, so that it never mixes two moments.
function isSelected(node) {
  const selection = getSelection();
  const isLine = node.matches("tr, .lane, p, dd, h1, h2, h3, pre");
  return isLine && !selection.isCollapsed && selection.containsNode(node, true);
}

// Changes a node in place until it equals the fresh one. That keeps the focus and scroll positions.
function update(node, fresh) {
  if (node.nodeName !== fresh.nodeName) return node.replaceWith(fresh);
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.matches("details")) fresh.open = node.open;
  if (isSelected(node)) return node.classList.toggle("held", node.textContent !== fresh.textContent);
  if (node.isEqualNode(fresh)) return;
  // A button that now does something else must lose the focus, or Enter would press it unread.
  if (node.matches("form")) return node.querySelector(".busy") ?? node.replaceWith(fresh);
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const [children, freshChildren] = [[...node.childNodes], [...fresh.childNodes]];
  children.forEach((child, at) => (freshChildren[at] ? update(child, freshChildren[at]) : child.remove()));
  node.append(...freshChildren.slice(children.length));
}

// Returns why the page's figures are old, or "" if they are not.
async function refresh() {
  // A page without live parts of its own asks for a cheap one, to update its banners and counts.
  const isLive = document.querySelector("main [data-live]:not(#outages), [data-retry]");
  const address = isLive ? location.href : document.body.dataset.statusUrl;
  const options = { headers: { "X-Postroad-Refresh": "1" }, redirect: "manual", signal: AbortSignal.timeout(TIMEOUT) };
  const response = await fetch(address, options);
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) {
    return "Your session has ended, so this page is no longer updated. Reload it to log in.";
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.ok && document.querySelector("[data-retry]")) location.reload();
  for (const part of pressed ? [] : document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) update(part, fresh);
  }
  const reason = page.getElementById("error")?.textContent.trim();
  if (response.ok || (reason && document.getElementById("error"))) return "";
  return `This page is no longer updated. ${reason ?? `The dashboard answers with HTTP ${response.status}.`}`;
}

async function keepLive() {
  const banner = document.getElementById("stale");
  for (let took = 0; ; ) {
    // A page that is slow to make is asked for less often.
    await new Promise((resolve) => setTimeout(resolve, Math.min(Math.max(INTERVAL, 5 * took), TIMEOUT / 2)));
    if (document.hidden) continue;
    const started = performance.now();
    const why = await refresh().catch(() => "The dashboard does not answer, so this page is no longer updated.");
    took = performance.now() - started;
    if (banner.textContent !== why) banner.textContent = why;
    banner.hidden = !why;
  }
}

if (document.body.dataset.statusUrl) keepLive();
