// A chart's picture is also its PNG download, so the page holds it once.

for (const link of document.querySelectorAll('figure a[download$=".png"]')) link.href = link.closest("figure").querySelector("img").src;
