// Opens the folds that a link points into, and gives each text that is cut off a button which shows it whole.

const byId = (id) => document.getElementById(id);
const openFolds = () => [...document.querySelectorAll("details[id][open]")].map((fold) => fold.id);

// What the reader has chosen is kept in the browser's history, so that Back and a reload restore it.
const remembered = { ...history.state };
function remember(changes) {
  history.replaceState(Object.assign(remembered, changes), "");
}

function reveal(hash) {
  const target = [...document.querySelectorAll("[id]")].find(({ id }) => hash === `#${encodeURI(id)}`);
  if (!target) return;
  for (let fold = target.closest("details"); fold; fold = fold.parentNode.closest("details")) fold.open = true;
  for (const fold of target.querySelectorAll(":scope > .fold")) fold.open = true;
  target.scrollIntoView();
}

function showWhole(box, isWhole) {
  box.classList.toggle("whole", isWhole);
  updateExpander(box);
}

function updateExpander(box) {
  const isWhole = box.classList.contains("whole");
  const isCut = box.scrollHeight > box.clientHeight + 1;
  box.classList.toggle("cut", isCut);
  if (!box.expander) {
    if (!isCut && !isWhole) return;
    box.expander = element("button", "expander");
    box.expander.addEventListener("click", () => {
      showWhole(box, !box.classList.contains("whole"));
      if (!box.classList.contains("whole")) box.expander.scrollIntoView({ block: "nearest" });
    });
    box.after(box.expander);
  }
  Object.assign(box.expander, { textContent: isWhole ? "Show less" : "Show the whole text", ariaExpanded: isWhole });
  box.expander.hidden = !isCut && !isWhole;
}

const clampedBoxes = new ResizeObserver((changes) => changes.forEach(({ target }) => updateExpander(target)));
function watchClamped(parents) {
  const boxes = parents.flatMap((parent) => [...parent.querySelectorAll(".clamped")]);
  for (const box of boxes) {
    updateExpander(box);
    clampedBoxes.observe(box);
  }
}

// A click on the link that is already in the address fires no hashchange.
addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (link) reveal(link.hash);
});
// A link within the page makes an entry of its own in the history.
addEventListener("hashchange", () => {
  reveal(location.hash);
  remember({ folds: openFolds() });
});
addEventListener("toggle", (event) => event.target.id && remember({ folds: openFolds() }), true);
if (remembered.folds) remembered.folds.forEach((id) => byId(id)?.setAttribute("open", ""));
else addEventListener("DOMContentLoaded", () => reveal(location.hash));
watchClamped([document]);
