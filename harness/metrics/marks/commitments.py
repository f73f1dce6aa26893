"""Finds where a response commits to an answer. What counts as a value there is up to the reference's kind.

A response is cut into passages, and those into sentences, of which only what they assert counts.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from harness.metrics.parsing import FUNCTIONS, spaced

# These join the parts of a sentence, and belong to no name or unit beside them.
SMALL_WORD = (
    r"(?:an?|the|it|its|he|she|they|we|i|you|his|her|their|this|that|these|those|there|here|is|are|was|were|be|been"
    r"|has|have|had|do|does|did|will|would|can|could|may|might|must|should|in|on|at|of|to|by|for|from|with|as|into|per"
    r"|and|or|but|so|if|when|while|which|who|because|since|after|before|than|then|thus|hence|therefore|also|just|still"
    r"|now|today|well|again|too|yes|no|maybe|perhaps|indeed|about|around|each|every|all|more|left|total|remaining|altogether"
    r"|\w{3,}ly|\w{3,}ed)"
)
DISPLAYED = r"\$\$(?P<display>[^$]+)\$\$|\\\[(?P<block>.{1,500}?)\\\]|\\\((?P<inline>.{1,500}?)\\\)"
_NOT = r"(?:\bnot|\bcannot|n['\u2019]t)"
REFUSAL = re.compile(
    rf"\bI(?:'m| am)? ?(?:do|could|ca)? ?{_NOT}(?! forget)"
    r"|\b(?:unable|impossible|no way) to (?:answer|determine|tell|say|solve|work|find)"
    rf"|{_NOT} (?:be (?:determined|answered|solved)|(?:have )?enough information)"
    r"|\bno idea|^(?:unclear|unknown)\b|\bnone of the (?:options|choices)",
    re.IGNORECASE,
)
HEDGE = re.compile(r"\b(?:(?:could|might|may) (?:also )?be|maybe|perhaps|possibly)\b|^Or\b", re.IGNORECASE)
_CLAUSE = r"(?:(?![;\u2014]|, (?:but|so|and|while|it|the|we)\b| but\b).)*"
# A refusal, a reason or another's view up to the end of its clause, and a label such as "step 2".
_UNASSERTED = re.compile(
    rf"(?:{REFUSAL.pattern}|\bI doubt|(?<!\band)(?<!\bbut)(?<!\bso)(?<!:) \(?(?-i:because(?! of)|since)\b"
    rf"|\b(?:some|many|people) (?:\w+ )?(?:say|think|believe|guess)){_CLAUSE}"
    r"|(?<=\d), (?:after|assuming|given) [^,=]{1,30}$"
    r"|\b(?:step|question|problem|part|equation|line|method|page) \(?\d+\)?(?![\d.,]\d)",
    re.IGNORECASE,
)
# A sentence that is a question, an offer, a note or a check.
_ASIDE = re.compile(
    r"\?\W*$|\b(?:let me know|(?:I |^)hope|feel free|if you (?:want|need|would|have any|like)|ask me|happy to)\b"
    r"|\b(?:I can (?:also )?(?:explain|show|help)|good luck)\b"
    r"|^\W*(?:note|(?:this|that|it) (?:agrees|matches|checks|confirms|assumes|took|is consistent))\b"
    r"|\b(?:to|me|I|we|us|let's|can) (?:double.)?(?:check|verif)\w*\b(?! in\b)|^\W*check\w*:",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    rf"(?:{_NOT}|\bnever|\bneither|\bnor|\brather than|\binstead of|\bunlike|\bthan)\**"
    r"(?: (?:in|a|an|the|be|option|choice|(?!only)\w+ly))* [^\w.,;:!?\n]*\Z",
    re.IGNORECASE,
)
# What follows the letter in "B) Oslo is wrong" or "B and C are not".
_IS_WRONG = re.compile(
    r"(?:[).:*]+ [^\n.,;]{1,60}?|(?:\)?(?:,? and|,) \(?[A-Z])+)?"
    r"\W{0,3} (?:is|are|does|can be)(?: wrong| incorrect| ruled out| not|n't)\b(?! only)"
)
_LONGEST_DENIAL = 40  # characters
# A sentence's end, but not the full stop of an initial or a title.
_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Mt)\.)\s++(?!\\times|=)"
    r"|(?<=[.!?]\*\*)\s+|(?<=。)|\n"
)
_AFTER_A_LETTER = re.compile(r"(?<=[a-z] [A-Z]\.) (?=(?:[A-Z]|The|This|It|So|But|We|Hence|Therefore)\b[^.])")
_ITEM_NUMBER = re.compile(r"(?:^|(?<=:))([ \t*#]*+)(\d{1,3})[.)](?=\**[ \t]+\S)", re.MULTILINE)
_DANGLING = re.compile(r"(?:[=,:(^/]| [-+*/x]|\b(?:the|an|of|to|by|for|with|and|or|is|are|we|then|equals))\s*\Z")

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_LONGEST_BOX = 2000  # characters; without a limit, an answer that loops on an open box takes quadratic time
# What makes two boxes two answers, if it stands between them.
_PARTS_BOXES = re.compile(
    r"\.|\b(?:so|thus|therefore|hence|then|answer|which|gives)\b|\n.*\w{4}|(?s:.{80})", re.IGNORECASE
)
_TAGGED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>|(?<!\S)####[ \t]*(\W*\d[^\w\n]*[\d.,/]*)$", re.S | re.I | re.M
)
_FIELD = re.compile(r'[{,]\s*"(?:final[_ ]?)?answer"\s*:\s*', re.IGNORECASE)
# "The answer is" or "Answer:", in several languages.
_LEAD = (
    r"(?<!this )(?:\b(?P<final>final )?(?:answers?|(?:correct|right|best) (?:option|choice)|respuesta|réponse|antwort"
    r"|risposta|resposta|ответ|उत्तर|jibu|cevap|odpowiedź)|答案|答え|답)\**(?: (?:correc?ta|correcte|final|finale))?"
    r"(?:(?P<verb>\s+(?:is|are|(?:would|should|must) be|es|est|ist|lautet|è|é|ni)\b|[是为은は])|\s*:)|^(?-i:A):"
)
_STATEMENT = re.compile(rf"(?:{_LEAD})[ \t:*]*+(?!not\b)(?=\s*+\S)", re.IGNORECASE | re.MULTILINE)
_LEAD_IN_MATHEMATICS = re.compile(
    r"(\\[\[(]|\$\$?|\\boxed\{)\s*\\text\w*\{([^{}]*answer[^{}]*)\}(?:\s|\\[ ,;]|\\quad)*", re.I
)
# The end of an answer prefix that announces the answer.
_OPEN_END = re.compile(rf"(?:{_LEAD}|\\boxed\{{|<answer>|####)[\s:*$(]*\Z", re.IGNORECASE)
_WRONG_ANSWER = re.compile(
    r"\b(?:wrong|incorrect|mistaken|worst|tempting|misleading|another|(?:second|next)[ -]best)\**"
    r" (?:answer|option|choice)s?\** (?:is|are|would be)\b(?:(?![.!?;]\s|, (?:but|so|and|while)\b)[^\n])*",
    re.IGNORECASE,
)
# "Wait" or the like at the start of a sentence.
_DOUBT = re.compile(
    r"(?:^|(?<=[.!?\u2026] ))\W*(?:(?:but|no|hmm|oh|sorry|however)\W+)*(?:wait|actually|correction|oops|hold on"
    r"|on second thought|scratch that|I (?:was wrong|made a mistake|forgot|missed|meant?))\b"
    r"|(?<=[.!] )no, (?:it is|it's|it should be|sorry|\d)",
    re.IGNORECASE | re.MULTILINE,
)
_ADMISSION = re.compile(r"\b(?:wrong|mistake|incorrect|forgot|missed|misread|not right|correction|scratch)\b", re.I)
_CONFIRMATION = re.compile(r"\b(?:check\w*|verif\w+|confirm\w*|yes|right|correct|indeed)\b", re.IGNORECASE)
_EXPLANATION = re.compile(
    r"\n[\s#*]{0,9}(?:Explanation|Reasoning|Reason|Note|Check|Verification)\**:|\sHere(?:'s| is) (?:why|how)\b"
)
# The label of a question, as in the examples before a prompt.
_QUESTION = re.compile(
    r"^(?:Question|Problem|Q|Pregunta|Frage|Domanda|Pergunta|Вопрос|Задача|Swali|问题|問題|질문|문제|प्रश्न)"
    r"(?: \d+)? ?:\s*",
    re.MULTILINE,
)
_LEADS_UP = re.compile(r"\A\Z|[:!]\Z|\AGiven\b|\ALet[^\n]*\Z")
_UNLABELLED_QUESTION = re.compile(r"\n(?:[^\n]*\?|[ \t*-]*\(?A[).]\**[ \t])")
_CONCLUDING = re.compile(
    r"\W*(?:so|therefore|thus|hence|finally|but|however|in (?:conclusion|summary|total|all))\b", re.I
)
# How a worked reference ends: as in GSM8K, or with "A:" or "the answer is".
_LAST_LINE = re.compile(r".*(?<!\S)####[ \t]*(.+)|(?:A|(?:Final )?Answer):\s*(.+)|.*\bthe answer is:? (.+?)\.?", re.I)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_MOST_BARE_WORDS = 5


class Passage(NamedTuple):
    """A box, or the text after "the answer is", a second thought or the response's start, up to the next of these."""

    text: str
    is_set_apart: bool = False  # so all of it is the answer
    is_final: bool = False  # so it opens with the answer, where "Answer:" may open with working
    is_second_thought: bool = False
    is_broken_off: bool = False  # inside a sentence
    is_cut: bool = False  # by a length limit

    @property
    def opening(self) -> str:
        return next(iter(sentences(self.text)), "")

    @property
    def body(self) -> str:
        return self.text.strip().partition("\n\n")[0] if self.is_final else self.text

    def conclusions(self) -> Iterator[str]:
        """Yields what its sentences assert, the last first, back to where it gives up. Guesses conclude nothing."""
        found = sentences(self.body)
        if len(found) > 1 and all(map(HEDGE.search, found[-2:])):
            return
        is_unfinished = self.is_broken_off and not self.is_final
        if is_unfinished or REFUSAL.search(self.opening):  # its last step is then not its result
            whole = found[:-1] if is_unfinished else found
            found = [one for one in whole[:1] if "=" not in one] + list(filter(_CONCLUDING.match, whole[1:]))
        for sentence in reversed(found):
            yield asserted(sentence)
            if REFUSAL.search(sentence):
                return


Reader = Callable[[Passage], list[str]]


def committed(response: str, prompt: str, read: Reader, is_cut: bool = False) -> list[str]:
    """The values of the response's last commitment that has any."""
    response = _WRONG_ANSWER.sub("", response.translate(_FULL_WIDTH))
    response = _LEAD_IN_MATHEMATICS.sub(r"\2 \1", response)
    for part in _own_parts(response, prompt):
        for passage in _passages(part, is_cut and response.rstrip().endswith(part)):
            values = read(passage)
            if values or _is_withdrawal(passage):
                return values
    return []


def before_run_on(response: str, read: Reader) -> str:
    """Drops a further question without a label, which a base model writes after a bare answer."""
    line = response.strip().partition("\n")[0]
    is_bare = len(line.split()) <= _MOST_BARE_WORDS and not line.endswith((":", "!", "?"))
    if is_bare and not re.search(r"[a-z]{2} .*\.$", line) and read(Passage(line)):
        return _UNLABELLED_QUESTION.split(response.strip(), maxsplit=1)[0]
    return response


def continued(answer_prefix: str, response: str) -> str:
    """Puts the end of an answer prefix before the response, where that end announces the answer."""
    lead = _OPEN_END.search(answer_prefix)
    return lead[0] + response if lead else response


def final_answer(reference: str) -> str:
    """The part of a worked reference that an answer must give."""
    earlier, _, last_line = reference.rstrip().rpartition("\n")
    concluded = _LAST_LINE.fullmatch(last_line)
    if concluded and concluded[1]:
        return concluded[1]
    apart, _ = _set_apart(reference) if "boxed" in reference or "<answer>" in reference else ({}, None)
    if apart:
        return apart[max(apart)].replace(" or ", ", ")
    return (concluded[2] or concluded[3]) if concluded and earlier else reference


def sentences(text: str) -> list[str]:
    """Splits a text into sentences and lines. Displayed mathematics stays whole."""
    text = re.sub(DISPLAYED, lambda display: " ".join(display[0].split()), text, flags=re.DOTALL)
    parts = _END.split(_AFTER_A_LETTER.sub("\n", _without_numbering(text)))
    return [sentence.strip() for sentence in parts if sentence.strip("*` ")]


@lru_cache(maxsize=64)
def asserted(sentence: str) -> str:
    """Leaves out reasons, refusals and others' views, and all of a question, an offer or a check."""
    return "" if _ASIDE.search(sentence) else _UNASSERTED.sub("", sentence)


def is_denied(text: str, start: int, end: int | None = None) -> bool:
    """Tells whether "not" comes before a place, or "is wrong" after its `end`."""
    return bool(_DENIAL.search(text[max(0, start - _LONGEST_DENIAL) : start]) or (end and _IS_WRONG.match(text, end)))


def prose_words(text: str) -> int:
    return len(re.findall(rf"(?<![\\\w{{])(?!(?:{FUNCTIONS})\b)[^\W\d]{{3,}}", text))


def _own_parts(response: str, prompt: str) -> list[str]:
    """Leaves out the questions that a base model runs on into. Another model may first repeat its own."""
    first, *others = map(str.strip, _QUESTION.split(response))
    asked = spaced(_QUESTION.split(prompt)[-1]) if others else ""  # the earlier ones are examples
    repeated = [part for part in others if spaced(part.partition("\n")[0]) in asked][-1:]
    if others and _LEADS_UP.search(first):
        return repeated or others[:1]
    return [first, *repeated]


def _is_withdrawal(passage: Passage) -> bool:
    if passage.is_second_thought:
        return bool(_ADMISSION.search(passage.text))
    return passage.is_final and bool(REFUSAL.search(passage.opening))


def _passages(response: str, is_cut: bool) -> list[Passage]:
    """A response's passages, the last first. A box goes before any later remark on it."""
    apart, open_box = _set_apart(response)
    text = response[:open_box]
    is_broken = open_box is not None or _is_broken_off(text, is_cut)
    last_apart = max(apart, default=-1)
    found = {start: Passage(inner, is_set_apart=True) for start, inner in apart.items()}
    leads = [*_STATEMENT.finditer(text), *filter(_is_second_thought, _DOUBT.finditer(text))]
    end = len(text)
    for lead in sorted(leads, key=re.Match.start, reverse=True):
        is_doubt = lead.re is _DOUBT
        following = _EXPLANATION.split(text[lead.start() if is_doubt else lead.end() : end])[0].rstrip()
        is_final = not is_doubt and bool(lead["verb"] or lead["final"])
        found[lead.start()] = Passage(
            following, is_final=is_final, is_second_thought=is_doubt, is_broken_off=is_broken and end == len(text)
        )
        end = lead.start()
    start, *explanation = _EXPLANATION.split(text[:end])
    found[-1] = Passage(start if explanation and len(sentences(start)) == 1 else "")
    found[-2] = Passage(text[:end], is_broken_off=is_broken, is_cut=is_cut)

    def is_remark(place: int) -> bool:
        passage = found[place]
        return 0 <= last_apart < place and not passage.is_second_thought and prose_words(passage.opening) > 0

    places = sorted(found, key=lambda place: (place > last_apart and not is_remark(place), place == last_apart, place))
    return [found[place] for place in reversed(places) if found[place].text]


def _is_broken_off(text: str, is_cut: bool) -> bool:
    """Tells whether a text stops inside a sentence. `is_cut` says that a length limit ended it."""
    return bool(_DANGLING.search(text[-20:])) or (is_cut and text[-1:].isalnum() and len(sentences(text)) > 1)


def _is_second_thought(doubt: re.Match[str]) -> bool:
    rest = _STATEMENT.split(doubt.string[doubt.start() : doubt.end() + _LONGEST_BOX], maxsplit=1)[0]
    return bool(_ADMISSION.search(rest)) or not _CONFIRMATION.search(rest)


def _set_apart(text: str) -> tuple[dict[int, str], int | None]:
    """The text of each box, tag and JSON field by where it ends, and where a box opens that is never closed.

    Boxes in one clause are one answer, with `or` between its parts.
    """
    found = {tag.end() - 1: (tag[1] or tag[2] or "").strip() for tag in _TAGGED.finditer(text)}
    for field in _FIELD.finditer(text):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, field.end())
            found[end - 1] = value.strip() if isinstance(value, str) else text[field.end() : end]
    found = {end: inner for end, inner in found.items() if not _BOX.search(inner)}
    parts: list[str] = []
    end = 0
    for box in _BOX.finditer(text):
        closing = box.end() if box[1] else _closing_brace(text, box.end())
        if closing is None and len(text) - box.end() <= _LONGEST_BOX:
            return found, box.start()
        if closing is not None:
            earlier = [] if _PARTS_BOXES.search(text[end : box.start()]) else parts
            parts = [*earlier, box[1] or text[box.end() : closing].strip()]
            end = closing
            found[end] = " or ".join(dict.fromkeys(parts))
    return found, None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, start + _LONGEST_BOX):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _without_numbering(text: str) -> str:
    """Puts bullets in place of the numbers of a list. A lone "1." counts only where it opens a line of words."""
    numbers = {int(match[2]) for match in _ITEM_NUMBER.finditer(text)}

    def bullet(match: re.Match[str]) -> str:
        number = int(match[2])
        is_item = numbers >= {*range(1, max(number, 2) + 1)} or (number == 1 and (match.start() > 0 or "#" in match[1]))
        return f"{match[1]}•" if is_item else match[0]

    return _ITEM_NUMBER.sub(bullet, text)
