const REFRESH_MILLISECONDS = 10000;

// Inside Airflow, follow its theme as it changes. Otherwise the style sheet follows the system's.
if (window.top !== window) {
  const airflow = window.top.document.documentElement;
  const follow = () => (document.documentElement.style.colorScheme = airflow.classList.contains("dark") ? "dark" : "light");
  new MutationObserver(follow).observe(airflow, { attributeFilter: ["class"] });
  follow();
}

function showTrouble(text) {
  Object.assign(document.getElementById("trouble"), { textContent: text, hidden: !text });
}

// Airflow's frame may not open a tab, and MLflow refuses to be framed. So Airflow's own window opens these links.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[target]");
  if (link) {
    event.preventDefault();
    window.top.open(link.href, "_blank", "noopener");
  }
});

// A form with `data-post` is sent as JSON, with its fields in the run's `conf`.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.post) return;
  event.preventDefault();
  const body = JSON.parse(form.dataset.body ?? "{}");
  for (const input of form.querySelectorAll("input")) {
    body.conf[input.name] = input.type === "checkbox" ? input.checked : input.value;
  }
  const button = form.querySelector("button");
  button.disabled = true;
  try {
    const headers = { "Content-Type": "application/json", "X-Requested-With": "freshrank" };
    const reply = await fetch(form.dataset.post, { method: "POST", headers, body: JSON.stringify(body) });
    if (!reply.ok) throw new Error(`Airflow answered ${reply.status}: ${await reply.text()}`);
    if (form.dataset.next) location.replace(form.dataset.next);
    else await refresh();
  } catch (error) {
    showTrouble(`That did not work. ${error.message}`);
    button.disabled = false;
  }
});

// Renew the parts that say what is happening now, and keep the keyboard's place in them.
let renewed = new Date();
async function refresh() {
  try {
    const reply = await fetch(location.href);
    if (!reply.ok) throw new Error(`Airflow answered ${reply.status}.`);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const part of document.querySelectorAll("[data-live]")) {
      const next = fresh.getElementById(part.id);
      if (next.isEqualNode(part)) continue;
      const stops = (root) => [...root.querySelectorAll("a, button, [tabindex]")];
      const focused = stops(part).indexOf(document.activeElement);
      const label = document.activeElement.textContent;
      part.replaceWith(next);
      // Focus never moves to another button, which Enter would then press.
      if (stops(next)[focused]?.textContent === label) stops(next)[focused].focus({ preventScroll: true });
    }
    renewed = new Date();
    showTrouble("");
  } catch (error) {
    showTrouble(`This page is as of ${renewed.toLocaleTimeString()}, and cannot be renewed. ${error.message}`);
  }
}
setInterval(() => document.hidden || !document.querySelector("[data-live]") || refresh(), REFRESH_MILLISECONDS);
