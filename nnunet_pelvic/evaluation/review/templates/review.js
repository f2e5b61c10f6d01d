"use strict";
// Keeps each observer's ratings in the browser's storage, and saves them as CSV.
const cases = read("index");
const items = cases.flatMap((entry, number) => entry.sets.map((set, place) => ({ ...entry, number, set, place })));
const state = { item: 0, structure: 0, scan: null, scanNumber: -1, observer: "", unsaved: false };
const memory = new Map(); // stands in where the browser refuses to store anything
const say = (text) => ($("message").textContent = text);

function recall(name, otherwise) {
  if (memory.has(name)) return memory.get(name);
  try {
    return JSON.parse(localStorage.getItem(`nnunet-pelvic/${settings.version}/${settings.id}/${name}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

function remember(name, value) {
  try {
    localStorage.setItem(`nnunet-pelvic/${settings.version}/${settings.id}/${name}`, JSON.stringify(value));
  } catch {
    memory.set(name, value);
    say("This browser stores nothing, so a reload loses the ratings. Save the CSV before leaving.");
  }
}

const own = (name) => `${name}/${state.observer.toLowerCase()}`;
const answers = () => (state.observer ? recall(own("by"), {}) : {});
const title = (item) => [item.label, item.set].filter(Boolean).join(", ");

// Only a reload keeps the observer. Whoever opens the page anew says who they are, and sees nobody else's ratings.
function keptObserver(name) {
  try {
    if (name !== undefined) sessionStorage.setItem(settings.id, name);
    return performance.getEntriesByType("navigation")[0].type === "reload" ? sessionStorage.getItem(settings.id) ?? "" : "";
  } catch {
    return "";
  }
}

function setObserver(name) {
  state.observer = name;
  keptObserver(name);
  say(name ? "" : "Type your name or initials under Observer, and press Enter.");
  showAnswers();
}

function named() {
  if (!state.observer) setObserver($("observer").value.trim());
  if (!state.observer) $("observer").focus();
  return Boolean(state.observer);
}

function answer(structure, change) {
  if (!named()) return;
  const all = answers(), key = `${state.item}/${structure}`;
  all[key] = { ...all[key], ...change };
  say("");
  remember(own("by"), all);
  state.unsaved = true;
  showAnswers();
}

function unrated() {
  const all = answers();
  const places = items.flatMap((item, i) => item.structures.map((_, structure) => [i, structure]));
  return places.filter(([i, structure]) => !all[`${i}/${structure}`]?.rating);
}

function goToUnrated() {
  const open = unrated();
  const after = ([i, structure]) => i > state.item || (i === state.item && structure > state.structure);
  if (!open.length) return say("Every structure is rated.");
  const [item, structure] = open.find(after) ?? open[0];
  openItem(item);
  select(structure, { travel: true });
}

function showAnswers() {
  const all = answers();
  [...$("structures").children].forEach((row, structure) => {
    const { rating, comment = "" } = all[`${state.item}/${structure}`] ?? {};
    row.classList.toggle("selected", structure === state.structure);
    if (row.querySelector(".comment").value !== comment) row.querySelector(".comment").value = comment;
    for (const button of row.querySelectorAll("[data-rating]")) {
      button.setAttribute("aria-pressed", Number(button.dataset.rating) === rating);
    }
  });
  let rated = 0, total = 0;
  items.forEach((item, i) => {
    const done = item.structures.filter((_, structure) => all[`${i}/${structure}`]?.rating).length;
    $("item").options[i].textContent = `${title(item)} (${done} of ${item.structures.length})`;
    rated += done;
    total += item.structures.length;
  });
  $("progress").textContent = `${rated} of ${total} rated`;
}

function select(structure, { travel }) {
  const item = items[state.item], { outlines } = state.scan.sets[item.place];
  if (!item.structures[structure]) return;
  // Unions lie under their parts, and the selected structure on top.
  const height = (i) => (i === structure ? 2 : item.structures[i].union ? 0 : 1);
  const layers = (all, dashed) => all
    .map((rings, i) => ({ outlines: rings, color: item.structures[i].color, dashed, height: height(i) }))
    .sort((a, b) => a.height - b.height);
  state.structure = structure;
  viewer.show(state.scan, [...layers(state.scan.reference, true), ...layers(outlines, false)]);
  const drawn = [outlines[structure], state.scan.reference[structure] ?? {}].find((rings) => Object.keys(rings).length);
  if (travel && drawn) viewer.centreOn(drawn);
  showAnswers();
}

function openItem(index) {
  const item = items[index];
  if (!item) return;
  const travel = item.number !== state.scanNumber;
  if (travel) Object.assign(state, { scan: read(`case-${item.number}`), scanNumber: item.number });
  $("item").selectedIndex = state.item = index;
  $("previous").disabled = index === 0;
  $("next").disabled = index === items.length - 1;
  $("guide-choice").hidden = !state.scan.reference.some((outlines) => Object.keys(outlines).length);
  $("structures").replaceChildren(...item.structures.map(({ name, color }, structure) => {
    const row = $("row").content.firstElementChild.cloneNode(true);
    row.querySelector(".name span").textContent = name;
    row.querySelector(".name i").style.background = color;
    if (!Object.keys(state.scan.sets[item.place].outlines[structure]).length) {
      row.querySelector("small").textContent = "no contour";
    }
    row.querySelector(".name").onclick = () => select(structure, { travel: true });
    row.querySelector(".comment").oninput = (event) => answer(structure, { comment: event.target.value });
    row.querySelector(".comment").onfocus = () => select(structure, { travel: false });
    for (const button of row.querySelectorAll(".ratings button")) {
      button.onclick = () => {
        answer(structure, { rating: Number(button.dataset.rating) || null });
        select(structure, { travel: false });
      };
    }
    return row;
  }));
  select(travel ? 0 : state.structure, { travel });
  remember("item", index);
}

// An apostrophe keeps a spreadsheet from running text as a formula. `evaluate` takes it off again.
const cell = (value) =>
  `"${String(value ?? "").replace(/(^|[;\t\r\n])(?=[\s'"]*[=+\-@＝＋－＠])/g, "$1'").replaceAll('"', '""')}"`;

function save() {
  if (!named()) return;
  const all = answers(), now = new Date().toISOString(), open = unrated();
  const rows = items.flatMap((item, i) => item.structures.map(({ name }, structure) => {
    const { rating, comment } = all[`${i}/${structure}`] ?? {};
    return [state.observer, settings.stage, item.label, item.set, name, rating, comment, settings.id, now, settings.version];
  }));
  const lines = ["observer,stage,case,set,structure,rating,comment,review,saved,format_version"];
  lines.push(...rows.map((row) => row.map(cell).join(",")));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  link.download = `ratings-stage${settings.stage}-${state.observer.replace(/[^\p{L}\p{N}]+/gu, "-")}.csv`;
  link.click();
  state.unsaved = false;
  if (!open.length) return say(`Saved all ${rows.length} ratings.`);
  const [item, structure] = open[0], first = `${items[item].structures[structure].name} of ${title(items[item])}`;
  say(`Saved, but ${open.length} of ${rows.length} structures are unrated. The first is ${first}.`);
}

// Typing ends as soon as the observer does anything else, so that the keys 1 to 4 rate again.
const TEXT = "#observer, .comment";
function endTyping() {
  const field = document.activeElement;
  if (field === $("observer")) setObserver(field.value.trim()); // a window without the focus sends no blur event
  if (field.matches(TEXT)) field.blur();
}
$("viewer").addEventListener("wheel", endTyping, { capture: true, passive: true });
addEventListener("pointerdown", (event) => event.target.matches(TEXT) || endTyping(), true);

addEventListener("keydown", (event) => {
  if (event.target.matches(TEXT)) return ["Enter", "Escape"].includes(event.key) && !event.isComposing && endTyping();
  if (event.ctrlKey || event.altKey || event.metaKey) return;
  const slices = { ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5 }[event.key];
  const structures = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (/^[0-4]$/.test(event.key)) answer(state.structure, { rating: Number(event.key) || null });
  else if (event.target.matches("select")) return;
  else if (slices) viewer.step(slices);
  else if (structures) select(state.structure + structures, { travel: true });
  else return;
  event.preventDefault();
});
addEventListener("beforeunload", (event) => memory.size && state.unsaved && event.preventDefault());
addEventListener("storage", showAnswers);
$("item").append(...items.map(() => new Option()));
$("item").onchange = (event) => {
  openItem(event.target.selectedIndex);
  event.target.blur();
};
$("previous").onclick = () => openItem(state.item - 1);
$("next").onclick = () => openItem(state.item + 1);
$("unrated").onclick = goToUnrated;
$("save").onclick = save;
$("observer").oninput = () => setObserver(""); // a name that is half typed may be someone else's
$("observer").onblur = () => setObserver($("observer").value.trim());
$("observer").value = keptObserver();
openItem(keptObserver() ? recall("item", 0) : 0);
setObserver($("observer").value);
