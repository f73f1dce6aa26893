// A chart's picture is also its PNG download, so the page holds it once.

for (const link of document.querySelectorAll('figure a[download$=".png"]')) link.href = link.closest("figure").querySelector("img").src;

// Tells the style sheet how much of the first screen lies above the first figure. An opened warning just pushes it down.
function fitFirstFigure() {
  const picture = document.querySelector("header figure img");
  if (!picture || document.querySelector("header details[open]")) return;
  picture.style.setProperty("--above-figure", `${picture.getBoundingClientRect().top + scrollY}px`);
}
addEventListener("resize", fitFirstFigure);
fitFirstFigure();
