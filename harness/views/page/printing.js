// Opens every fold for printing, and afterwards leaves the page as it was. This runs last, once the answers are drawn.

let closedFolds = [];

addEventListener("beforeprint", () => {
  document.body.classList.add("printing");
  closedFolds = [...document.querySelectorAll("details:not([open])")];
  for (const fold of closedFolds) fold.open = true;
  fitTables();
});

addEventListener("afterprint", () => {
  for (const fold of closedFolds) fold.open = false;
  document.body.classList.remove("printing");
  fitTables();
});
