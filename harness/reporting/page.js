"use strict";

const PAGE = 20;
const MOST_COLUMNS = 4;
const byId = (id) => document.getElementById(id);

// Prompts and answers only ever become text nodes.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const number = (cell) => Number(cell.dataset.value.replace("inf", "Infinity"));
  const rows = [...body.rows].sort((first, second) => {
    const [one, other] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (!one.textContent || !other.textContent) return !one.textContent - !other.textContent; // empty cells go last
    if ("value" in one.dataset) return sign * (number(one) - number(other) || 0);
    return sign * one.firstChild.data.localeCompare(other.firstChild.data, "en", { numeric: true });
  });
  body.append(...rows);
}

// The text, with the first word at which it leaves the reference marked.
function marked(text, reference) {
  if (reference === undefined || text === reference) return [text];
  let start = 0;
  while (start < text.length && text[start] === reference[start]) start++;
  if (text.codePointAt(start - 1) > 0xffff) start--; // not inside a character
  start -= text.slice(Math.max(0, start - 24), start).match(/[A-Za-z0-9À-ɏ]*$/)[0].length * /^\S/.test(text.slice(start));
  const word = text.slice(start).match(/^\s*\S{0,24}/u)[0];
  const mark = element("mark", "", word);
  mark.title = word ? "It differs from the first column from here on" : "It ends here, and the first column goes on";
  return [text.slice(0, start), mark, text.slice(start + word.length)];
}

function showAnswers({ runs, turns }) {
  const first = runs.find((run) => run.baseline !== null)?.baseline ?? 0;
  const nearness = (number) => (number === first ? 0 : runs[number].baseline === first ? 1 : 2);
  const order = [...runs.keys()].sort((one, other) => nearness(one) - nearness(other));
  const choosers = order.slice(0, MOST_COLUMNS).map((chosen, column) => {
    const options = runs.map((run, number) => new Option(run.label, number, false, number === chosen));
    return Object.assign(element("select", "", ...options), { ariaLabel: `The run in column ${column + 1}` });
  });
  byId("choosers").append(...choosers);
  byId("differing-label").hidden = runs.length < 2;
  const answersTo = (turn) => choosers.map((chooser) => turn.answers[chooser.value]);
  let matches = [];

  function article(turn) {
    const answers = answersTo(turn);
    const place = [`prompt ${turn.id}`, `turn ${turn.turn}`, turn.sample && `sample ${turn.sample}`, turn.category];
    const columns = answers.map((answer) => {
      if (!answer) return element("div", "quiet", "This run has no such turn.");
      const same = answer !== answers[0] && answer[0] === answers[0]?.[0] ? " · same as the first column" : "";
      const text = element("div", "answer", ...marked(answer[0], answers[0]?.[0]));
      const reasoning = answer[2] ? [element("details", "answer", element("summary", "", "Reasoning"), answer[2])] : [];
      return element("div", "", ...reasoning, text, element("small", "", answer[1] + same));
    });
    const heading = element("small", "", place.filter(Boolean).join(" · "));
    const reference = turn.reference ? [element("div", "prompt reference", `Reference: ${turn.reference}`)] : [];
    const prompt = element("div", "prompt", turn.prompt);
    return element("article", "", heading, prompt, ...reference, element("div", "columns", ...columns));
  }

  function showMore() {
    const list = byId("answers");
    list.append(...matches.slice(list.children.length, list.children.length + PAGE).map(article));
    byId("more").hidden = list.children.length === matches.length;
  }

  function refresh() {
    const query = byId("search").value.toLowerCase();
    matches = turns.filter((turn) => {
      const texts = answersTo(turn).filter(Boolean).map((answer) => answer[0]);
      if (!texts.length || (byId("differing").checked && new Set(texts).size < 2)) return false;
      return [turn.id, turn.category ?? "", turn.prompt, ...texts].some((text) => text.toLowerCase().includes(query));
    });
    byId("count").textContent = `${matches.length.toLocaleString("en")} of ${turns.length.toLocaleString("en")} turns`;
    byId("answers").replaceChildren();
    showMore();
  }

  for (const control of [byId("search"), byId("differing"), ...choosers]) control.addEventListener("input", refresh);
  byId("more").addEventListener("click", showMore);
  refresh();
}

for (const heading of document.querySelectorAll(".sortable th")) heading.addEventListener("click", () => sortBy(heading));
if (byId("answer-data")) showAnswers(JSON.parse(byId("answer-data").textContent));
