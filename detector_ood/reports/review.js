"use strict";
const FIRST = 24, MORE = 200; // tiles that a group starts with, and adds at a time
const byId = id => document.getElementById(id);
const blob = (kind, index) => byId(kind + index).textContent;
const data = JSON.parse(byId("data").textContent);
const dialog = document.querySelector("dialog");

// Answers are kept by photo and box, so a page that is made anew from the same photos still has them.
const storeKey = `detector-ood ${data.store}`;
const keyOf = box => `${data.photos[box.photo].id} ${box.box} ${box.label}`;
// `answers` has a name, or null for "fine". `singles` are the boxes that were answered apart from their group.
let answers = {}, singles = {}, names = {}, isStored = true;
function restore() {
  try { ({ answers, singles, names } = JSON.parse(localStorage.getItem(storeKey)) ?? { answers, singles, names }); } catch { isStored = false; }
}
function store() {
  try { localStorage.setItem(storeKey, JSON.stringify({ answers, singles, names })); } catch { isStored = false; }
}
const answerOf = row => answers[keyOf(data.boxes[row])];
const verdictOf = answer => answer === undefined ? "" : answer === null ? "fine" : "unknown";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function markButtons(group, row, labels, properties = {}) {
  return Object.entries(labels).map(([verdict, text]) =>
    element("button", { ...properties, onclick: () => mark(group, row, verdict) }, text));
}

const groupKey = group => keyOf(data.boxes[group.rows[0]]);
const withGroup = group => group.rows.filter(row => !singles[keyOf(data.boxes[row])]);

// One box, or without `row` the group. A group's answer spares the boxes that have their own; "none" clears those too.
function mark(group, row, verdict, name = group.input.value) {
  for (const each of row !== undefined ? [row] : verdict === "none" ? group.rows : withGroup(group)) {
    const key = keyOf(data.boxes[each]);
    delete answers[key];
    delete singles[key];
    if (verdict !== "none") answers[key] = verdict === "fine" ? null : name.trim() || "unknown";
    if (verdict !== "none" && row !== undefined) singles[key] = true;
  }
  store();
  paint([group]);
}

function rename(group) {
  names[groupKey(group)] = group.input.value;
  for (const key of group.rows.map(row => keyOf(data.boxes[row]))) {
    if (answers[key] && !singles[key]) answers[key] = group.input.value.trim() || "unknown";
  }
  store();
  paint([group]);
}

function nameOne(group, row) {
  const name = prompt("What is it?", answerOf(row) ?? group.input.value);
  if (name !== null) mark(group, row, "unknown", name);
}

function paint(groups) {
  for (const group of groups) {
    const verdicts = new Set(group.rows.map(row => verdictOf(answerOf(row))));
    group.section.dataset.verdict = verdicts.size === 1 ? [...verdicts][0] : "";
    for (const tile of group.tiles.children) {
      const box = data.boxes[tile.row], answer = answerOf(tile.row);
      const called = `${data.header.detector.class_names[box.label]} ${Math.round(100 * box.confidence)} %`;
      tile.dataset.verdict = verdictOf(answer);
      tile.lastChild.textContent = answer === undefined ? called : answer === null ? `fine: ${called}` : `unknown: ${answer}`;
    }
  }
  const all = data.boxes.map((_, row) => verdictOf(answerOf(row))), count = kind => all.filter(each => each === kind).length;
  byId("status").textContent = !all.length ? "No box is flagged." :
    `${count("unknown")} unknown, ${count("fine")} fine, ${count("")} without an answer` +
    (isStored ? "" : ". This browser cannot keep answers: save them before you leave.");
}

function addTiles(group, count) {
  const from = group.tiles.children.length;
  group.tiles.append(...group.rows.slice(from, from + count).map(row => element("figure", { tabIndex: -1, row },
    element("img", { src: `data:image/jpeg;base64,${blob("crop", row)}`, loading: "lazy", alt: "A flagged box", onclick: () => showPhoto(row) }),
    element("div", { className: "marks" }, ...markButtons(group, row, { unknown: "unknown", fine: "fine", none: "×" }, { tabIndex: -1 })),
    element("figcaption", {}))));
  const left = group.rows.length - group.tiles.children.length;
  Object.assign(group.more, { hidden: !left, textContent: `Show more (${left} left)` });
}

function showPhoto(row) {
  const { photo, box: [x0, y0, x1, y1] } = data.boxes[row], { path, size: [width, height] } = data.photos[photo];
  const share = (length, whole) => `${100 * length / whole}%`;
  dialog.querySelector("img").src = `data:image/jpeg;base64,${blob("photo", photo)}`;
  Object.assign(byId("outline").style, { left: share(x0, width), top: share(y0, height), width: share(x1 - x0, width), height: share(y1 - y0, height) });
  byId("path").textContent = path;
  dialog.showModal();
}

function save() {
  const boxes = data.boxes.flatMap(({ photo, box, label }, row) => answerOf(row) === undefined ? [] :
    [{ image: data.photos[photo].path, image_id: data.photos[photo].id, box, label, unknown: answerOf(row), views: blob("views", row) }]);
  if (!boxes.length) return alert("No box has an answer yet.");
  const href = URL.createObjectURL(new Blob([JSON.stringify({ ...data.header, boxes })], { type: "application/json" }));
  element("a", { href, download: "answers.json" }).click();
}

function build(group, index, first) {
  group.rows = Array.from({ length: group.count }, (_, offset) => first + offset);
  const value = names[groupKey(group)] ?? group.name;
  group.input = element("input", { value, placeholder: "Its name", ariaLabel: "Its name", oninput: () => rename(group) });
  group.tiles = element("div", { className: "tiles" });
  group.more = element("button", { onclick: () => { addTiles(group, MORE); paint([group]); } });
  const part = group.count < group.objects ? ` (${group.count} of ${group.objects} objects are here)` : "";
  const bar = element("div", { className: "bar" }, element("h2", {}, `${index + 1}. ${group.title}${part}`), group.input,
    ...markButtons(group, undefined, { unknown: `All ${group.count} unknown`, fine: `All ${group.count} fine`, none: "No answer" }));
  group.section = element("section", { tabIndex: 0, group }, bar, group.tiles, group.more);
  addTiles(group, FIRST);
  return group.section;
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || dialog.open) return;
  const group = event.target.closest("section")?.group, tile = event.target.closest("figure");
  if (!group) { // a key answers only for what is visibly in focus
    if (event.key === "s") save();
    else if (["j", "k"].includes(event.key)) lastFocused?.focus();
    return;
  }
  if (event.target.tagName === "INPUT") {
    if (event.key === "Enter" && !event.isComposing) mark(group, undefined, "unknown");
    if (["Enter", "Escape"].includes(event.key) && !event.isComposing) group.section.focus();
    return;
  }
  const goTo = step => data.groups[data.groups.indexOf(group) + step]?.section.focus();
  const answer = verdict => { (tile ?? group.section).scrollIntoView({ block: "nearest" }); mark(group, tile?.row, verdict); };
  const action = {
    j: () => goTo(1),
    k: () => goTo(-1),
    ArrowRight() {
      if (tile && !tile.nextSibling) group.more.click();
      (tile ? tile.nextSibling : group.tiles.firstChild)?.focus();
    },
    ArrowLeft: () => (tile?.previousSibling ?? group.section).focus(),
    Escape: () => group.section.focus(),
    u: () => answer("unknown"),
    f: () => answer("fine"),
    x: () => answer("none"),
    n: () => tile ? nameOne(group, tile.row) : (group.input.focus(), group.input.select()),
    Enter: tile && (() => showPhoto(tile.row)),
    s: save,
  }[event.key];
  if (action) { event.preventDefault(); action(); }
}

restore();
let first = 0, lastFocused;
document.addEventListener("focusin", event => { lastFocused = event.target.closest("section") ?? lastFocused; });
document.querySelector("main").append(...data.groups.map((group, index) => build(group, index, (first += group.count) - group.count)));
paint(data.groups);
data.groups[0]?.section.focus({ preventScroll: true });
byId("save").onclick = save;
dialog.onclick = () => dialog.close();
document.addEventListener("keydown", onKey);
addEventListener("storage", () => { restore(); paint(data.groups); }); // another tab has answered
addEventListener("beforeunload", event => { if (!isStored && Object.keys(answers).length) event.preventDefault(); });
