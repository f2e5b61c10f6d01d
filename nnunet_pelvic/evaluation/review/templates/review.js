"use strict";
// Keeps each observer's ratings in the browser's storage, and saves them as CSV.
const cases = read("index");
const items = cases.flatMap((entry, number) => entry.sets.map((set, place) => ({ ...entry, number, set, place })));
const state = { item: 0, structure: 0, scan: null, scanNumber: -1 };
const memory = new Map(); // stands in where the browser refuses to store anything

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
    $("message").textContent = "This browser stores nothing, so a reload loses the ratings. Save the CSV before leaving.";
  }
}

const observer = () => $("observer").value.trim();
const answers = () => recall(`by/${observer().toLowerCase()}`, {});

function named() {
  $("message").textContent = observer() ? "" : "Type your name or initials under Observer first.";
  if (!observer()) $("observer").focus();
  return Boolean(observer());
}

function answer(structure, change) {
  if (!named()) return;
  const all = answers(), key = `${state.item}/${structure}`;
  all[key] = { ...all[key], ...change };
  remember(`by/${observer().toLowerCase()}`, all);
  showAnswers();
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
    const title = [item.label, item.set].filter(Boolean).join(", ");
    $("item").options[i].textContent = `${title} (${done} of ${item.structures.length})`;
    rated += done;
    total += item.structures.length;
  });
  $("progress").textContent = `${rated} of ${total} rated`;
}

function select(structure, { travel }) {
  const item = items[state.item], { outlines } = state.scan.sets[item.place];
  const layers = (all, dashed) =>
    all.map((own, i) => ({ outlines: own, color: item.structures[i].color, dashed, bold: !dashed && i === structure }));
  state.structure = structure;
  viewer.show(state.scan, [...layers(state.scan.reference, true), ...layers(outlines, false)]);
  const slices = Object.keys(outlines[structure] ?? {});
  if (travel && slices.length) viewer.goTo(slices[slices.length >> 1]);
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
    for (const button of row.querySelectorAll("[data-rating]")) {
      button.onclick = () => {
        const again = button.getAttribute("aria-pressed") === "true";
        answer(structure, { rating: again ? null : Number(button.dataset.rating) });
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
  const all = answers();
  const rows = items.flatMap((item, i) => item.structures.map(({ name }, structure) => {
    const { rating, comment } = all[`${i}/${structure}`] ?? {};
    return [observer(), settings.stage, item.label, item.set, name, rating, comment, settings.id, settings.version];
  }));
  const lines = ["observer,stage,case,set,structure,rating,comment,review,format_version"];
  lines.push(...rows.map((row) => row.map(cell).join(",")));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  link.download = `ratings-stage${settings.stage}-${observer().replace(/[^\p{L}\p{N}]+/gu, "-")}.csv`;
  link.click();
}

addEventListener("keydown", (event) => {
  if (event.target.matches("input:not([type=range], [type=checkbox]), select")) return;
  if (event.ctrlKey || event.altKey || event.metaKey) return;
  const slices = { ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5 }[event.key];
  if (slices) viewer.step(slices);
  else if (/^[1-4]$/.test(event.key)) answer(state.structure, { rating: Number(event.key) });
  else return;
  event.preventDefault();
});
$("item").append(...items.map(() => new Option()));
$("item").onchange = (event) => {
  openItem(event.target.selectedIndex);
  event.target.blur();
};
$("previous").onclick = () => openItem(state.item - 1);
$("next").onclick = () => openItem(state.item + 1);
$("save").onclick = save;
$("observer").value = recall("observer", "");
$("observer").oninput = () => {
  $("message").textContent = "";
  remember("observer", observer());
  showAnswers();
};
openItem(recall("item", 0));
