// Shows users' text, with marks for a search's matches and for the word at which two answers part.
"use strict";

const LONGEST_MARK = 24; // characters
const WORDS = new Intl.Segmenter("en", { granularity: "word" });

// Prompts and answers only ever become text nodes.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A pattern that finds the query as plain text in any case, or null for an empty query.
function searchPattern(query) {
  return query ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu") : null;
}

function matchesIn(text, pattern) {
  const found = pattern ? [...text.matchAll(pattern)] : [];
  return found.map((match) => ({ start: match.index, end: match.index + match[0].length }));
}

// The nodes of text[from:to], with the parts that lie in a match marked.
function withMatches(text, matches, from = 0, to = text.length) {
  const nodes = [];
  let position = from;
  for (const match of matches) {
    const start = Math.max(match.start, from);
    const end = Math.min(match.end, to);
    if (start >= end) continue;
    nodes.push(text.slice(position, start), element("mark", "match", text.slice(start, end)));
    position = end;
  }
  return [...nodes, text.slice(position, to)];
}

function searched(text, pattern) {
  return withMatches(text, matchesIn(text, pattern));
}

// The first word of the text that the other does not have in that place. It is empty where the text just ends.
function divergence(text, other) {
  let shared = 0;
  while (shared < text.length && text[shared] === other[shared]) shared++;
  // Either text may be inside a word here, as the second of "is 4" and "is 42" is.
  const wordStart = (of) => WORDS.segment(of).containing(shared)?.index ?? shared;
  const start = Math.min(wordStart(text), wordStart(other));
  const spaces = text.slice(start).match(/^\s*/)[0].length;
  const word = WORDS.segment(text).containing(start + spaces);
  const rest = word ? text.slice(start + spaces, word.index + word.segment.length) : "";
  return { start, end: start + spaces + [...rest].slice(0, LONGEST_MARK).join("").length };
}

// The nodes of an answer. `first` is the answer of the first run in view, if it has one.
function markedAnswer(text, first, pattern) {
  const matches = matchesIn(text, pattern);
  if (first === undefined || text === first) return withMatches(text, matches);
  const { start, end } = divergence(text, first);
  const mark = element("mark", "divergence", ...withMatches(text, matches, start, end));
  mark.title = end > start ? "It differs from the first answer from here on" : "It ends here, and the first answer goes on";
  return [...withMatches(text, matches, 0, start), mark, ...withMatches(text, matches, end)];
}
