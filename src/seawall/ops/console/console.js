// Names come from the service's users, so they reach the page only as text nodes.

const $ = (id) => document.getElementById(id);
const PLOTS = {
  local_hits: "Local tier",
  host_hits: "Host tier",
  redis_hits: "Redis",
  loads: "Source",
  hit_rate: "Hit rate",
  invalidations: "Invalidations",
};

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function button(text, className, onclick) {
  return Object.assign(make("button", className, text), { type: "button", onclick });
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const number = (n) => compact.format(n < 1 ? Math.round(n * 10) / 10 : n);
// Rounded down, so that only a perfect record reads 100%.
const percent = (share) => (share == null ? "–" : `${Math.floor(share * 1000 + 1e-9) / 10}%`);
const bytes = (n) => (n < 2 ** 20 ? `${Math.round(n / 1024)} KB` : `${(n / 2 ** 20).toFixed(1)} MB`);

function span(seconds) {
  if (seconds == null) return "–";
  for (const [unit, size] of [["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3]]) {
    if (seconds >= size) return `${+(seconds / size).toFixed(seconds < 10 * size ? 1 : 0)} ${unit}`;
  }
  return `${Math.max(Math.round(seconds * 1e6), 0)} µs`;
}
const ago = (seconds) => (seconds < 1 ? "now" : `${span(Math.round(seconds))} ago`);

// What is under the pointer or has the focus is left alone, or a click could land on its replacement.
function fill(node, children) {
  if (!node.querySelector("button:active, button:focus-visible")) node.replaceChildren(...children);
}

function table(node, header, rows, empty) {
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  const body = rows.map((cells) => row("td", cells));
  for (const line of body) line.firstChild.title = line.firstChild.textContent;
  fill(node, [row("th", header), ...(rows.length ? body : [row("td", [make("span", "quiet", empty)])])]);
  return node;
}

function plot(field, title, points, now) {
  const format = field === "hit_rate" ? percent : (n) => `${number(n ?? 0)}/s`;
  const known = points.filter((point) => point[field] != null);
  const top = field === "hit_rate" ? 1 : Math.max(1, ...known.map((point) => point[field]));
  const length = Math.max(30, now - (points[0]?.time ?? now));
  const x = (point) => (100 * (1 - (now - point.time) / length)).toFixed(2);
  const line = known.map((point) => `${x(point)},${(100 - (95 * point[field]) / top).toFixed(2)}`).join(" ");
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: field, role: "img", "aria-label": title });
  if (known.length) {
    svg.append(shape("polygon", { class: "area", points: `${x(known[0])},100 ${line} ${x(known.at(-1))},100` }));
    svg.append(shape("polyline", { class: "line", points: line }));
  }
  const axis = make("div", "axis", make("span", "", ago(length)), make("span", "", `0 to ${format(top)}`), make("span", "", "now"));
  return make("div", "card", make("h2", "", title, make("span", field, format(points.at(-1)?.[field]))), svg, axis);
}

function showFigures({ recent, recent_seconds, total, processes, ...state }) {
  const each = (count) => `${number(count / Math.max(recent_seconds, 1))}/s`;
  const memory = processes.reduce((sum, process) => sum + process.local_bytes, 0);
  const figures = [
    ["Hit rate", percent(recent.hit_rate), `of ${each(recent.calls)} calls`],
    ["Loads", each(recent.loads), `${span(recent.loads ? recent.load_seconds / recent.loads : null)} each`],
    ["Consistency", percent(total.consistency), `${number(total.mismatches)} wrong in ${number(total.checks)} checks`],
    ["Confirmation", span(state.recent_confirmations.mean), `99% within ${span(state.recent_confirmations.p99)}`],
    ["Local memory", bytes(memory), `in ${processes.length} process${processes.length === 1 ? "" : "es"}`],
    ["Redis memory", bytes(state.redis_bytes), state.redis_fullness ? `${percent(state.redis_fullness)} of maxmemory` : "no limit"],
  ];
  fill($("figures"), figures.map(([title, value, note]) => make("div", "card", make("small", "", title), make("b", "", value), make("small", "", note))));
  fill($("plots"), Object.entries(PLOTS).map(([field, title]) => plot(field, title, state.points, state.time)));
}

function showTables(state) {
  const counts = { Local: "local_hits", Host: "host_hits", Redis: "redis_hits", Loads: "loads", Shared: "shared_loads", Rejected: "rejections", Stale: "stale_serves", Refused: "refused_fills" };
  const functions = Object.entries(state.functions).map(([name, f]) => [
    name,
    number(f.recent.calls / Math.max(state.recent_seconds, 1)),
    percent(f.recent.hit_rate),
    ...Object.values(counts).map((field) => number(f[field])),
    number(f.load_errors + f.redis_errors + f.timeouts),
    span(f.load_time.mean),
    bytes(f.local_bytes),
    make("span", f.mismatches ? "bad" : "", percent(f.consistency)),
  ]);
  const header = ["Function", "Calls/s", "Hit rate", ...Object.keys(counts), "Errors", "Load time", "Memory", "Consistent"];
  table($("functions"), header, functions, "No calls yet");

  const link = (name) => button(name, "name", () => explain(name));
  table($("hot"), ["Name", "Calls/s"], state.hot.map((key) => [link(key.name), number(key.per_second)]), "No calls lately");
  const invalidations = state.recent_invalidations.map(({ name, count, time, by }) => [
    make("span", "", link(name), count > 1 ? make("small", "", ` and ${count - 1} more`) : ""),
    Object.assign(make("span", "", ago(state.time - time)), { title: by ?? "" }),
  ]);
  table($("invalidations"), ["Name", "When"], invalidations, "None lately");

  const processes = state.processes.map((p) => {
    const warming = p.warming.filter((w) => !w.finished).map((w) => `warming ${w.function}: ${w.done} of ${w.total}`);
    const notes = [p.queued_invalidations ? `${p.queued_invalidations} queued` : "", p.override, ...warming];
    return [p.label, number(p.local_entries), `${bytes(p.local_bytes)} of ${bytes(p.local_capacity)}`, span(state.time - p.started), notes.filter(Boolean).join(", ") || "well"];
  });
  table($("processes"), ["Process", "Entries", "Memory", "Up", "State"], processes, "None is reporting");

  const latest = new Map();
  for (const event of state.events.filter((e) => !e.through)) {
    const topic = `${event.kind} ${event.kind === "switch" ? event.time : event.function || event.process}`;
    if (!latest.has(topic)) latest.set(topic, event);
  }
  const events = [...latest.values()].slice(0, 4).map((e) => make("li", e.kind === "mismatch" ? "bad" : "", e.text, make("small", "", ago(state.time - e.time))));
  fill($("events"), events.length ? events : [make("li", "quiet", "Nothing so far")]);
}

function showSwitches(state) {
  fill($("settings"), (state.settings.length ? state.settings : ["namespace: on"]).map((text) => make("li", "", text)));
  $("end_rehearsals").hidden = !state.switches.rehearsals.some((r) => r.until > state.time && r.keys !== "canary");
  const known = new Set([...$("scope").options].map((option) => option.value));
  for (const name of Object.keys(state.functions)) if (!known.has(name)) $("scope").add(new Option(name, name));
  fill($("canaries"), state.canaries.map((c) => {
    const columns = ["calls", "loads", "errors", "checks", "mismatches"];
    const rows = ["canary", "control"].map((side) => [side, percent(c[side].hit_rate), span(c[side].mean), ...columns.map((column) => number(c[side][column]))]);
    const end = (text, action) => button(text, "", (event) => act(action, { function: c.function || null }, event.target));
    const title = make("p", "wide", `Canary on ${c.function || "the namespace"}: ${c.trying}`);
    const sides = table(make("table"), ["Side", "Hit rate", "Time", "Calls", "Loads", "Errors", "Checks", "Wrong"], rows);
    return make("div", "", make("div", "row", title, end("Promote", "promote"), end("Roll back", "roll_back")), make("div", "scroll", sides));
  }));
}

async function ask(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  const response = await fetch(`api/${path}`, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  const result = await response.json();
  const locked = response.status === 401;
  $("login").hidden = !locked;
  document.querySelector("main").hidden = locked;
  if (!response.ok) throw new Error(result.error);
  return result;
}

function say(node, text, tone) {
  node.textContent = text;
  node.classList.toggle("bad", tone === "bad");
  node.classList.toggle("good", tone === "good");
}

async function refresh() {
  try {
    const state = await ask("state");
    document.title = `Seawall: ${state.namespace}`;
    $("namespace").textContent = state.namespace;
    fill($("alerts"), state.alerts.map((alert) => make("li", "", make("b", "", alert.name), alert.text)));
    if (state.time) for (const show of [showFigures, showTables, showSwitches]) show(state);
    say($("status"), state.alerts.length ? `${state.alerts.length} alert${state.alerts.length > 1 ? "s" : ""}` : "No alerts", state.alerts.length ? "bad" : "");
  } catch (error) {
    say($("status"), error instanceof TypeError ? "The console does not answer" : error.message, "bad");
  }
}

async function explain(name) {
  const show = (rows) => $("explanation").replaceChildren(...rows.flatMap(([label, text]) => [make("dt", "", label), make("dd", "", text)]));
  $("explain").elements.name.value = name;
  show([["", "Asking every process…"]]);
  $("explain").parentNode.scrollIntoView({ block: "nearest" });
  show(await ask("explain", { name }).then(({ rows }) => [["name", name], ...rows], (error) => [["failed", error.message]]));
}

async function act(action, options, trigger) {
  trigger.disabled = true;
  say($("outcome"), "Waiting for confirmation…");
  try {
    const { confirmed } = await ask(action, options);
    say($("outcome"), confirmed ? "Confirmed by every process." : "Not confirmed: Redis did not answer.", confirmed ? "good" : "bad");
  } catch (error) {
    say($("outcome"), error.message, "bad");
  }
  trigger.disabled = false;
  trigger.blur();
}

function onSubmit(id, handle) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    handle(Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value !== "")), event.submitter);
  };
}

for (const action of ["set_mode", "canary", "rehearse"]) {
  onSubmit(action, (options, trigger) => {
    for (const field of ["share", "check"]) if (field in options) options[field] /= 100;
    for (const field of ["ttl", "duration"]) if (+options[field]) options[field] = +options[field];
    const scope = $("scope").value || null;
    const drastic = !scope && options.share > 0.5 && (action === "rehearse" || ["off", "shadow"].includes(options.mode));
    if (!drastic || confirm("Most calls of the whole namespace will go to the source. Go ahead?")) act(action, { ...options, function: scope }, trigger);
  });
}
onSubmit("explain", ({ name }) => explain(name));
onSubmit("login", ({ token }) => {
  sessionStorage.setItem("token", token.trim());
  refresh();
});
$("end_rehearsals").onclick = (event) => act("end_rehearsals", {}, event.target);

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
$("theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
};

function takeToken() {
  if (!location.hash) return;
  sessionStorage.setItem("token", location.hash.slice(1));
  history.replaceState(null, "", location.pathname); // out of the address bar, and so out of screenshots
}
addEventListener("hashchange", takeToken);
takeToken();
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
