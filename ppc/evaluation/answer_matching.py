"""Decides whether a model's output contains an expected answer. Does not import torch.

Both texts are split into terms (words, numbers and symbols) in a canonical form. The answer's terms
must occur consecutively in the output.
"""

import unicodedata
from decimal import Decimal

import regex

# The template may have opened the block, and max_new_tokens may have ended it.
REASONING_PATTERN = regex.compile(
    r"""(?isx)
      \A.*(?: [<\[◁]/(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]▷]
            | <\|end_of_thought\|> | <channel\|> | <\|channel\|>final<\|message\|> )
    | (?: [<◁](?:\w+:)?(?:think|thinking|thought|reasoning)[>▷] | \[think\]
        | <\|begin_of_thought\|> | <\|channel>thought | <\|channel\|>analysis ).*
    """
)
# Applied in order, after NFKC.
SUBSTITUTIONS = {
    r"\p{Default_Ignorable_Code_Point}|(?<=\d)(?:st|nd|rd|th)\b": "",
    r"[\u2010-\u2013\u2212]": "-",
    r"[\u2019\u02bc]": "'",
    r"\u2044": "/",
    r"♯": "#",
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"(?<=\d) to (?=\d)": "-",
    # Grades and blood types. "A plus B" is a sum, and "A positive review" has an article.
    r"(?<=\b(?:[A-FO]|AB))[ -](?:plus(?! \w\b| \d)|positive(?! \w))\b": "+",
    r"(?<=\b(?:[A-FO]|AB))[ -](?:minus(?! \w\b| \d)|negative(?! \w))\b": "-",
    r"\u0130": "I",  # casefold would add a combining dot
    r"(?i)\b(?:minus|negative) (?=\d)": "-",
    r"\\(?=[$%])|(?<=\d)\{(?=,\})|(?<=\{?,)\}(?=\d)": "",  # LaTeX: \$1{,}200
    r"(?<=-)\p{Sc}(?=\d)": "",
    r"(?<![\d:])0(?=\d:\d\d)|(?<=\d):00(?![\d:])": "",  # 09:00 is 9
}
# NFKC would join these to the preceding digit: 10² is not 102.
NUMBER_SUFFIX_PATTERN = regex.compile(r"(?<=\d)(?=([²³¹⁰⁴-⁹⁻])|[¼-¾⅐-⅞])")
SCIENTIFIC_PATTERN = regex.compile(r"(?a)(?<![\w.])\d+(?:\.\d+)?[eE][+-]?\d\d?\b")
SMALL_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
TENS_WORDS = "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"
WORD_VALUES = {word: value for value, word in enumerate(SMALL_NUMBER_WORDS)}
WORD_VALUES |= {word: 10 * value for value, word in enumerate(TENS_WORDS, 2)}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# An English cardinal, such as "twenty-one" or "1.5 million". One in a fraction stays as words.
CARDINAL_PATTERN = regex.compile(
    r"""(?ix)
    (?(DEFINE) (?P<small>(?:\L<tens>(?:[ -]\L<digits>\b)?|\L<small>)\b) (?P<scale>\L<scales>\b) )
    (?<!\bpoint\ )\b
    (?: (?:(?:(?&small)|(?<![.,])[0-9]{1,3}(?:\.[0-9]+)?)[ -])?(?&scale)
        (?: [ -](?&scale) | \ (?&small) | \ and\ (?>(?&small))(?!\ (?&scale))
          | (?<=hundred)\ and\ (?>(?&small))(?!\ hundred) ){0,20}
      | (?&small) )
    (?P<fraction> \ point\ \L<small>\b | \ and\ a\ half
      | [ -](?:half|(?:third|quarter|fourth|fifth|sixth|eighth|tenth)s?)\b | -first | -second )?
    """,
    small=SMALL_NUMBER_WORDS,
    digits=SMALL_NUMBER_WORDS[1:10],
    tens=TENS_WORDS,
    scales=list(SCALES),
)
PRONOUN_PATTERN = regex.compile(
    r"(?i)\b(?:(?:the|this|that|no|which|each|every|any|a \w+|(?:the|this) \w+(?<!s)) one"
    r"|one(?= of| another| can| could| might| must| should| would|'s))\b"
)
GROUPING_SPACE_PATTERN = regex.compile(r"(?<=\d)[\xa0\u2009\u202f](?=\d{3}(?!\d))")
ABBREVIATION_PATTERN = regex.compile(r"(?<!\p{LC})\p{LC}(?:(?:\. ?\p{LC}(?=\.))+\.|\.[mM]\b)")
UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
TERM_PATTERN = regex.compile(
    rf"""(?V1x)
      (?P<sign>(?<![\d\p{{LC}}%)°-])-)?
      (?: (?P<integer>[1-9]\d{{0,2}}(?:(?:,\d\d){{0,3}}(?:[,']\d{{3}})+|(?:\ \d{{3}}){{2,}}))
          (?P<fraction>\.\d+)?(?![.,]?\d)                  # 1,200.50 and 1,20,000
        | (?P<integer>[1-9]\d{{0,2}}(?:\.\d{{3}})+)
          (?:(?P<fraction>,\d+)|(?<=\.\d{{3}}\.\d{{3}}))(?![.,]?\d)  # 1.200,50
        | (?P<compound>\d+(?:(?:\.\d+){{2,}}|(?:[:/]\d+)+))  # a version, a time or a fraction
        | (?P<compound>\d+\^-?\d+|\d\d?\ \d/\d\d?(?![\d/]))  # 10^3 and 1 1/2
        | (?<!\d,)(?P<integer>\d+)(?P<fraction>,\d\d?)(?!,?\d)       # 4,5
        | (?P<integer>\d+)(?P<fraction>\.\d+)?
        | (?<![\w.)])(?P<fraction>\.\d+) )
    | [〇零一二三四五六七八九十百千万萬億亿]+ | [\p{{Katakana}}ー]+ | \p{{Hangul}}+
    | [{UNSPACED_LETTER}&&\p{{L}}]\p{{M}}*
    | (?<=\p{{L}})'(?:s|d|m|ll|re|ve)\b
    | [A-Fa-fOo]{{1,3}}-(?![\w-])                          # a grade or blood type
    | [\p{{L}}\p{{M}}--{UNSPACED_LETTER}--\p{{Katakana}}--\p{{Hangul}}]+
      (?:(?<=[nN])'[tT]\b | \+\+ | [+\#♭](?![\w+]))?      # can't, C++ and C#
    | !?\p{{Sm}}+ | [\p{{So}}--[°©®]]
    """
)
UNIT_PATTERN = regex.compile(r"[\p{Sc}%]")
# Matches at each index that a negation precedes, in the same clause.
NEGATION_PATTERN = regex.compile(
    r"(?i)(?<=(?:(?<!\p{LC})(?:not|non|isn't|aren't|wasn't)(?: an?| the)?|不)"
    r"""[ _*"'(\p{Sc}-]{0,4})"""
)
# Korean particles, by their first syllable, and Arabic and Hebrew prefixes attach to a word.
SUFFIX_PATTERN = regex.compile(
    "[은는이가을를의에으로와과도만입인일임예였요야다라랑나며님씨께]|부터|까지|보다|처럼|한테|하고"
)
PREFIX_PATTERN = regex.compile(r"[\u0648\u0641\u05d5]?[\u0628\u0644\u05d1\u05d4\u05dc\u05de]?")
# A letter that is not part of "e-mail", "N/A", "I'd", "B12" or "20 °C".
LETTER_PATTERN = regex.compile(
    r"(?<![\p{LC}\d°]|\w['/-])[A-Za-z](?![\p{LC}\d+#♭-]|['/]\p{LC})(?<!(?i:not (?:option )?\(?.))"
)
# "A" and "I" are words if one follows, unless it follows only a label, as in "A is correct".
ARTICLE_PATTERN = regex.compile(
    r"""(?:\ba|(?<=(?:^|[.!?:\n])[\s"*]{0,9})A|\b[Ii])"""
    r"""(?= +["*$]*(?!(?:is|was|would|must|and|or|because|since|as|seems)\b)[\p{LC}\d])"""
)
# What precedes the one option that an output selects, if it also names others.
SELECTION_PATTERN = regex.compile(
    r"""(?x)
    (?: (?i: answer(?:\ is)? | \b(?:correct|best|right)\ (?:option|choice)(?:\ is)?
           | (?:\bI|'d|would|will)\ (?:choose|pick|select) ) :?[\s*(]+ (?:[Oo]ption\ )?
      | 答案[是为:\s*(]+ | \A[\s*(]*(?=[A-Z][.,:)*]) )
    ([A-Z]|[a-z](?=[.)](?!\w)|$)) (?![\p{LC}\d+\#'-]) (?!(?:,|\ and|\ or)\ [A-Z]\b)
    """
)
LIST_MARKER_PATTERN = regex.compile(r"(?m)^[ \t]*\d+[.)](?= +\S)")


def contains_answer(output: str, expected: str) -> bool:
    """Return whether `output`, outside its reasoning block, states `expected`.

    Letter case, punctuation and the format of a number are ignored. Signs, combining marks and the
    symbols of `expected` are not. An occurrence directly after "not" does not count.
    """
    output = remove_reasoning(output)
    if expected.strip() == "1":
        output = PRONOUN_PATTERN.sub("it", output)
    output, expected = _normalize_text(output), _normalize_text(expected)
    expected_terms = list(map(_format_term, TERM_PATTERN.finditer(expected)))
    if not expected_terms:  # only punctuation, such as "-"
        return any(expected.strip() in (word, word.strip('.,"*`')) for word in output.split())
    if len(expected_terms) == 1 and regex.fullmatch("[a-z]", expected_terms[0]):
        output = ARTICLE_PATTERN.sub("", output)
        letters = SELECTION_PATTERN.findall(output)[-1:] or LETTER_PATTERN.findall(output)
        return expected_terms[0] in map(str.lower, letters)
    if len(expected_terms) == 1 and len(LIST_MARKER_PATTERN.findall(output)) > 1:
        output = LIST_MARKER_PATTERN.sub("", output)
    matches, terms = [], []
    for match in TERM_PATTERN.finditer(output):
        if (term := _format_term(match)) in expected_terms or not _is_symbol(term):
            matches.append(match)
            terms.append(term)
    expected_units = set(UNIT_PATTERN.findall(expected))
    negated_indices = {match.start() for match in NEGATION_PATTERN.finditer(output)}
    for index in range(len(terms) - len(expected_terms) + 1):
        if all(map(_matches_term, terms[index : index + len(expected_terms)], expected_terms)):
            start, end = matches[index].start(), matches[index + len(expected_terms) - 1].end()
            units = set(UNIT_PATTERN.findall(output[max(start - 2, 0) : end + 2]))
            has_other_unit = units and expected_units and units.isdisjoint(expected_units)
            if start not in negated_indices and not has_other_unit:
                return True
    return False


def remove_reasoning(output: str) -> str:
    """Return the text after a reasoning model's <think> block. It is empty if the block is open."""
    return REASONING_PATTERN.sub("", output).strip()


def split_terms(text: str) -> list[str]:
    """Return the words, numbers and symbols of `text`, each in its canonical form."""
    return list(map(_format_term, TERM_PATTERN.finditer(_normalize_text(text))))


def _normalize_text(text: str) -> str:
    text = GROUPING_SPACE_PATTERN.sub(",", text)
    text = NUMBER_SUFFIX_PATTERN.sub(lambda match: "^" if match[1] else " ", text)
    text = CARDINAL_PATTERN.sub(_format_cardinal, unicodedata.normalize("NFKC", text))
    text = SCIENTIFIC_PATTERN.sub(lambda match: f"{Decimal(match[0]):f}", text)
    for pattern, replacement in SUBSTITUTIONS.items():
        text = regex.sub(pattern, replacement, text)
    return ABBREVIATION_PATTERN.sub(lambda match: regex.sub("[. ]", "", match[0]), text)


def _format_cardinal(match: regex.Match[str]) -> str:
    if match["fraction"]:
        return match[0]
    parts: list[Decimal] = []  # their sum is the value
    for word in regex.split("[ -](?:and )?", match[0].casefold()):
        if scale := SCALES.get(word):  # it multiplies the smaller parts before it
            multiplier = sum(part for part in parts if part < scale) or Decimal(1)
            parts = [*(part for part in parts if part >= scale), multiplier * scale]
        elif word in WORD_VALUES or word[0].isdigit():
            parts.append(Decimal(WORD_VALUES.get(word, word)))
    return f"{sum(parts):f}" if parts else match[0]


def _format_term(match: regex.Match[str]) -> str:
    """A number loses its separators and trailing zeros. It keeps leading zeros, as a code needs."""
    if not (match["integer"] or match["fraction"]):
        return match[0].casefold()
    integer = regex.sub(r"\D", "", match["integer"] or "0")
    number = f"{integer}.{(match['fraction'] or '')[1:]}"
    digits = regex.sub(r"\d", lambda digit: str(int(digit[0])), number)
    return (match["sign"] or "") + digits.rstrip("0").removesuffix(".")


def _is_symbol(term: str) -> bool:
    return unicodedata.category(term[-1]).startswith("S") and not term[0].isalpha()


def _matches_term(term: str, expected_term: str) -> bool:
    prefix, match, suffix = term.partition(expected_term)
    has_valid_prefix = not prefix or (len(match) > 2 and PREFIX_PATTERN.fullmatch(prefix))
    return bool(match and has_valid_prefix and (not suffix or SUFFIX_PATTERN.match(suffix)))
