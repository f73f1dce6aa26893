// Shows the answers of the chosen runs side by side.
// One `view` decides both the controls and the answers. It is kept in the browser's history, so Back restores both.

const TURNS_AT_ONCE = 20;
const MOST_PRINTED = 200; // turns, unless the reader has asked for more
const MOST_COLUMNS = 4;
const MARK_FILTERS = ["wrong", "unanswered"];

function runName(run) {
  return run.state ? `${run.label} (${run.state})` : run.label;
}

// Puts the baseline first, then the runs that are compared with it, and unfinished runs last.
function firstView(runs) {
  const baseline = runs.find((run) => run.baseline !== null)?.baseline;
  const place = (number) => {
    if (number === baseline) return 0;
    if (runs[number].state) return 3;
    return runs[number].baseline === baseline ? 1 : 2;
  };
  const isNarrow = matchMedia("(max-width: 700px)").matches;
  // With room for one run beside the baseline, that is the first that the verdict names.
  const verdict = isNarrow ? byId("finding").textContent : "";
  const mention = (number) => verdict.split(runs[number].label)[0].length;
  const inOrder = [...runs.keys()].sort((one, other) => place(one) - place(other) || mention(one) - mention(other));
  const chosen = inOrder.slice(0, MOST_COLUMNS);
  const columns = isNarrow ? Math.min(2, chosen.length) : chosen.length;
  return { chosen, columns, search: "", differing: false, wrong: false, unanswered: false };
}

function answersInView(turn, numbers) {
  return numbers.map((number) => turn.answers[number]).filter(Boolean);
}

// Runs may word one turn differently, as in a sweep over prompts.format.
function questionsOf(turn, answers) {
  return [...new Set(answers.map((answer) => turn.questions[answer.question]))];
}

function placeOf(turn, questions) {
  const categories = new Set(questions.map((question) => question.category));
  return [turn.name, ...categories].filter(Boolean).join(" · ");
}

function questionParts({ prompt, references }, pattern) {
  const parts = [element("div", "prompt clamped", ...searched(prompt, pattern))];
  if (references.length) {
    const texts = references.flatMap((text) => [" · ", ...searched(text, pattern)]).slice(1);
    parts.push(element("div", "reference clamped", references.length > 1 ? "References: " : "Reference: ", ...texts));
  }
  return parts;
}

function explanations(answer) {
  return (answer.verdicts ?? []).flatMap((verdict) => verdict.games.map((game) => game.text));
}

function verdictDetails(verdict, pattern) {
  const details = element("details", "verdict", element("summary", "", verdict.summary));
  for (const game of verdict.games) {
    const lead = game.lead ? [element("b", "", game.lead), " "] : [];
    details.append(element("p", "", ...lead, ...searched(game.text, pattern)));
  }
  details.open = details.querySelector("mark") !== null;
  return details;
}

function isShown(turn, numbers, view, pattern) {
  const answers = answersInView(turn, numbers);
  if (!answers.length) return false;
  if (view.differing && numbers.length > 1 && new Set(answers.map((answer) => answer.text)).size < 2) return false;
  if (MARK_FILTERS.some((mark) => view[mark] && !answers.some((answer) => answer.mark === mark))) return false;
  if (!pattern) return true;
  const written = answers.flatMap((answer) => [answer.text, answer.reasoning, ...explanations(answer)]);
  const asked = questionsOf(turn, answers).flatMap(({ category, prompt, references }) => [category, prompt, ...references]);
  return [turn.name, ...asked, ...written].some((text) => text && text.search(pattern) >= 0);
}

// Whether two answers are alike up to a cut in either, so that the page cannot tell where they part.
function partAtCut(answer, other) {
  const kept = answer.cutAfter ?? other.cutAfter;
  const start = ({ text }) => [...text].slice(0, kept).join("");
  return kept !== undefined && start(answer) === start(other);
}

// `question` is given where the runs in view do not share one.
function answerColumn(run, answer, question, first, pattern) {
  const column = element("div", "", element("div", "run-name", runName(run)));
  if (!answer) {
    column.append(element("div", "quiet", "This run has no such turn."));
    return column;
  }
  if (question) column.append(...questionParts(question, pattern));
  // Above the answer, so that the verdicts of all columns stand in one line.
  column.append(...(answer.verdicts ?? []).map((verdict) => verdictDetails(verdict, pattern)));
  if (answer.reasoning) {
    const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"));
    reasoning.append(...searched(answer.reasoning, pattern));
    reasoning.open = reasoning.querySelector("mark") !== null;
    column.append(reasoning);
  }
  const isSame = answer !== first && answer.text === first?.text;
  const isHidden = first && answer.text !== first.text && partAtCut(answer, first);
  const likeness = (isSame && "same as the first") || (isHidden && "differs from the first, at or after the cut");
  const facts = [answer.mark && element("b", answer.mark, answer.mark), answer.facts, likeness];
  const footer = facts.filter(Boolean).flatMap((fact) => [" · ", fact]).slice(1);
  column.append(element("div", "answer", ...markedAnswer(answer.text, isHidden ? undefined : first?.text, pattern)));
  column.append(element("small", "", ...footer));
  return column;
}

function turnArticle(turn, runs, numbers, pattern) {
  const questions = questionsOf(turn, answersInView(turn, numbers));
  const isShared = questions.length === 1;
  const article = element("article", "", element("small", "", ...searched(placeOf(turn, questions), pattern)));
  if (isShared) article.append(...questionParts(questions[0], pattern));
  const first = turn.answers[numbers[0]];
  const columns = numbers.map((number) => {
    const answer = turn.answers[number];
    return answerColumn(runs[number], answer, isShared ? null : turn.questions[answer?.question], first, pattern);
  });
  article.append(element("div", "columns", ...columns));
  return article;
}

// A long prompt scrolls in a box of its own, which could hide its match.
function revealMatches(articles) {
  const marks = articles.flatMap((article) => [...article.querySelectorAll(":is(.prompt, .reference) > mark:first-of-type")]);
  for (const mark of marks) mark.parentNode.scrollTop = mark.offsetTop - mark.parentNode.clientHeight / 2;
}

// Shows the key to each mark that the drawn answers have.
function updateKey(turns, numbers) {
  const answers = turns.flatMap((turn) => answersInView(turn, numbers));
  const words = new Set(answers.flatMap(({ mark, facts }) => [mark, ...facts.replace(/(taken as) .*/s, "$1").split(" · ")]));
  for (const entry of byId("answer-marks").children) {
    const { word, shownBy } = entry.dataset;
    entry.hidden = word ? !words.has(word) : !byId("answers").querySelector(shownBy);
  }
}

function describePrint(printed, turns, runs, view) {
  const isFiltered = view.search || view.differing || MARK_FILTERS.some((mark) => view[mark]);
  if (printed === turns.length && view.columns === runs.length) return "";
  const share = (part, whole) => `${part.toLocaleString("en")} of the ${whole.length.toLocaleString("en")}`;
  return (
    `This print has ${share(printed, turns)} turns and ${share(view.columns, runs)} runs that the page holds` +
    `${isFiltered ? ", as its search and filters chose them" : ""}. The rest are in report.html.`
  );
}

// The first turn in view: its number among those drawn, its place on the screen, and which of its texts are unfolded.
function readingPlace() {
  const edge = byId("choosers").getBoundingClientRect().bottom;
  const articles = [...byId("answers").children];
  const number = articles.findIndex((article) => article.getBoundingClientRect().bottom > edge);
  const article = articles[number];
  return article && { number, top: article.getBoundingClientRect().top, unfolded: foldables(article).map(isUnfolded) };
}

const foldables = (article) => [...article.querySelectorAll(".clamped, details")];
const isUnfolded = (part) => part.matches(".whole, [open]");

function restorePlace(article, { top, unfolded }) {
  const parts = foldables(article);
  if (parts.length === unfolded.length) {
    for (const part of parts.filter((_, number) => unfolded[number])) {
      if (part.matches("details")) part.open = true;
      else showWhole(part, true);
    }
  }
  // The new answers may be shorter than what the reader had scrolled past.
  const box = article.getBoundingClientRect();
  const edge = byId("choosers").offsetHeight;
  scrollBy(0, box.top - (top + box.height > edge ? top : edge));
}

function addChoosers(runs) {
  const choosers = [];
  for (let column = 1; column <= Math.min(runs.length, MOST_COLUMNS); column++) {
    const chooser = element("select", "", ...runs.map((run, number) => new Option(runName(run), number)));
    choosers.push(Object.assign(chooser, { ariaLabel: `The run in column ${column}`, autocomplete: "off" }));
    byId("columns").append(new Option(column === 1 ? "1 run" : `${column} runs`, column));
  }
  byId("choosers").append(...choosers);
  return choosers;
}

function showAnswers({ runs, turns }) {
  const choosers = addChoosers(runs);
  const names = runs.map(runName).join("\n"); // a page that was written again may have other runs
  let view = remembered.names === names ? remembered.view : firstView(runs);
  let shown = [];
  const drawn = () => byId("answers").children.length;
  const numbers = () => view.chosen.slice(0, view.columns);

  function readControls() {
    return {
      chosen: choosers.map((chooser) => Number(chooser.value)),
      columns: Number(byId("columns").value),
      search: byId("search").value,
      differing: byId("differing").checked,
      wrong: byId("wrong").checked,
      unanswered: byId("unanswered").checked,
    };
  }

  function setControls() {
    choosers.forEach((chooser, column) => (chooser.value = view.chosen[column]));
    byId("columns").value = view.columns;
    byId("search").value = view.search;
    byId("differing").checked = view.differing;
    for (const mark of MARK_FILTERS) byId(mark).checked = view[mark];
  }

  function drawUpTo(count) {
    const list = byId("answers");
    for (const article of [...list.children].slice(count)) article.remove();
    const next = shown.slice(list.children.length, count);
    const articles = next.map((turn) => turnArticle(turn, runs, numbers(), searchPattern(view.search)));
    list.append(...articles);
    watchClamped(articles);
    revealMatches(articles);
    updateKey(shown.slice(0, count), numbers());
    byId("more").hidden = list.children.length === shown.length;
  }

  // Other runs may fail a filter in other turns, so the place is that turn or the next which is still shown.
  function redrawInPlace() {
    const place = readingPlace();
    const count = drawn();
    const later = new Set(place ? turns.slice(turns.indexOf(shown[place.number])) : []);
    draw();
    const number = shown.findIndex((turn) => later.has(turn));
    drawUpTo(Math.max(count, number + TURNS_AT_ONCE));
    if (number >= 0) restorePlace(byId("answers").children[number], place);
  }

  function draw() {
    choosers.forEach((chooser, column) => (chooser.hidden = column >= view.columns));
    byId("differing-label").hidden = view.columns < 2;
    const pattern = searchPattern(view.search);
    shown = turns.filter((turn) => isShown(turn, numbers(), view, pattern));
    const scope = byId("partial") ? " on this page" : "";
    byId("count").textContent = `${shown.length.toLocaleString("en")} of ${turns.length.toLocaleString("en")} turns${scope}`;
    byId("answers").replaceChildren();
    drawUpTo(TURNS_AT_ONCE);
  }

  byId("columns-label").hidden = runs.length < 2;
  for (const mark of MARK_FILTERS) {
    byId(`${mark}-label`).hidden = !turns.some((turn) => turn.answers.some((answer) => answer?.mark === mark));
  }
  byId("reading").addEventListener("input", ({ target }) => {
    view = readControls();
    if (choosers.includes(target)) redrawInPlace();
    else draw();
    remember({ names, view });
  });
  byId("more").addEventListener("click", () => drawUpTo(drawn() + TURNS_AT_ONCE));
  addEventListener("beforeprint", () => {
    const count = drawn();
    drawUpTo(Math.max(count, MOST_PRINTED));
    byId("printed").textContent = describePrint(drawn(), turns, runs, view);
    addEventListener("afterprint", () => drawUpTo(count), { once: true });
  });
  // A browser may refill the controls on Back, with no input event.
  addEventListener("pageshow", setControls);
  setControls();
  draw();
}

if (byId("answer-data")) showAnswers(JSON.parse(byId("answer-data").textContent));
