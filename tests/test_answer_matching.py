"""The matcher of expected answers. The examples are model-written."""

import random
import unicodedata

import pytest

from ppc.evaluation.answer_matching import SCALES, WORD_VALUES, contains_answer

SENTENCES = ["{}", "It is {}.", "**{}**", "Answer: {}, I think", "({})", '"{}"', "答案是{}。"]
CORRECT_OUTPUTS = {
    "45": ["$45.00", "45,00 €", "45%", "+45", "- 45", "40-45", "40–45", "the 45th", "४५", "x=45"],
    "1200": ["1,200", "1.200,00", "1\u202f200", "1'200", r"\$1{,}200", "1200.0"],
    "1,200,000": ["1200000", "12,00,000", "1.200.000", "1 200 000"],
    "-18": ["−18 °C", "–18", "-$18", "$-18", "minus 18", "是-18度"],
    "0.5": [".5", "0.50", "0,5"],
    "2": ["1,2,3", "2. It is shorter."],
    "1/2": ["½"],
    "8am": ["At 8 AM.", "8:00 a.m.", "08:00am-6pm"],
    "$45": ["45 dollars", "45 $"],
    "555-0142": ["(555) 0142", "555\u20110142"],
    "A": ["a", "A.", "(a) seal", "A) seal", "A is correct", "Vitamin A helps", "选A", "A - seal"],
    "(B)": ["The answer is **B**", r"\boxed{B}", "B, not A"],
    "A-": ["an A−.", "a-"],
    "C++": ["I use c++.", "C++17"],
    "x < 5": ["x<5"],
    "-": ["-", "It is -."],
    "👍": ["Yes👍️"],
    "US": ["the U.S. army"],
    "J. K. Rowling": ["J.K. Rowling's"],
    "Straße": ["STRASSE"],
    "istanbul": ["İstanbul'da"],
    "can't": ["I can’t"],
    "not spam": ["Not spam", "not_spam"],
    "부산": ["부산입니다", "부산에서 만나요"],
    "القاهرة": ["المكتب بالقاهرة"],
    "yes": ["Yes- it is"],
    "C": ["A) is a fish. The answer is C.", "A, B and C"],
    "東京": ["首都は東京です"],
    "กรุงเทพ": ["อยู่ที่กรุงเทพครับ"],
    "Paris": ["<b>Paris</b>", "在Paris市", "<think>Rome?</think>Paris", "Paris- a city"],
    "Rome": ["Why not? Rome is near.", "It is not. Rome is."],
    "12": ["Twelve", "twelve-year-old"],
    "seven": ["7", "seven"],
    "1": ["One.", "There is only one", "The answer is one"],
    "-5": ["minus five"],
    "1,500,000": ["1.5 million", "1.5e6", "one million five hundred thousand"],
    "100": ["a hundred", "between one hundred and two hundred"],
    "1e-05": ["0.00001"],
    "10^-3": ["10⁻³"],
    "3/4": [r"\frac{3}{4}"],
    "3-5 days": ["three to five days"],
    "B+": ["a B plus grade", "Type B positive."],
    "O-": ["O negative"],
    "F#": ["F♯ minor"],
    "positive": ["A positive review"],
    "One Direction": ["the One Direction song"],
    "€9": ["9 euros, after 10% off"],
}
WRONG_OUTPUTS = {
    "45": ["45.50", "450", "-45", "1.45", "45,000", "2:45", "45/2", "0.45", ".45", "4 5"],
    "200": ["1,200", "1\xa0200"],
    "-18": ["18", "10-18", "- 18", "+18"],
    "2": ["1. Mix\n2. Bake", "1/2", "2.0.1"],
    "102": ["10²"],
    "007": ["7"],
    "$45": ["€45", "45%"],
    "A": ["C, a large bird", "A large bird: C", "C. A gull", "A+", "A-", "N/A", "9 a.m.", "not A"],
    "C": ["C++", "C#", "20 °C", "Washington, D.C."],
    "D": ["I'd say B", "3D"],
    "E": ["B, e.g. cod", "by e-mail"],
    "I": ["I think it is II", "I'm sure"],
    "B": ["C. Options A and B are fish.", "B is a fish, so the answer is (C)"],
    "A+": ["A-", "A"],
    "AB": ["AB-"],
    "C++": ["C#", "C"],
    "x < 5": ["x > 5", "x <= 5"],
    "+": ["-", "C++"],
    "👍": ["👎"],
    "can": ["I can't", "I cannot"],
    "toxic": ["not toxic", "non-toxic", "It isn't toxic"],
    "दाल": ["दिल", "दल"],
    "má": ["ma", "mà"],
    "ข้าว": ["ข่าว"],
    "부산": ["부산물", "동부산"],
    "三": ["十三"],
    "インド": ["インドネシア"],
    "Paris": ["<think>Paris?</think>Rome", "<think>Paris", "Paris?</think>Rome", "Parisian", ""],
    "": ["", "a"],
    "1": ["the one", "No one knows", "one of them", "twenty-one", "one third", "1e3", "1 million"],
    "two": ["two hundred", "twenty-two", "two and a half", "two point five", r"\frac{1}{2}"],
    "10": ["10^3", "10³", "often"],
    "1/2": ["1 1/2", "1½"],
    "€45": ["$45, or 10 €"],
    "cat": ["not a cat", "It isn't the **cat**"],
    "F": ["F minus", "The correct option is B. F is wrong.", "Answer: b. Not so F"],
    "G": ["I would choose B because G is slow", "答案是C。G是错的"],
}


def list_pairs(outputs_by_answer):
    return [(text, answer) for answer, texts in outputs_by_answer.items() for text in texts]


def test_another_spelling_of_the_answer_is_correct():
    assert [pair for pair in list_pairs(CORRECT_OUTPUTS) if not contains_answer(*pair)] == []


def test_a_similar_but_different_answer_is_wrong():
    assert [pair for pair in list_pairs(WRONG_OUTPUTS) if contains_answer(*pair)] == []


@pytest.mark.parametrize("sentence", SENTENCES)
def test_numbers_match_if_and_only_if_their_values_are_equal(sentence):
    generator = random.Random(0)
    for _ in range(200):
        value = generator.choice([-1, 1]) * generator.randrange(1, 10 ** generator.randint(1, 9))
        value /= generator.choice([1, 100])
        expected = f"{value:.2f}".removesuffix(".00")
        number_format = generator.choice(["{:.2f}", "{:,.2f}", "${:,.2f}", "{:+.4f}"])
        for other in value, -value, value * 10, value + 1, value + 0.01, value + 1000:
            output = sentence.format(number_format.format(other))
            assert contains_answer(output, expected) == (other == value), (output, expected)


def spell_number(value):
    for word, scale in reversed(SCALES.items()):
        if value >= scale:
            count, remainder = divmod(value, scale)
            separator = " and " if remainder < 100 else " "
            ending = separator + spell_number(remainder) if remainder else ""
            return f"{spell_number(count)} {word}{ending}"
    words = {value: word for word, value in WORD_VALUES.items()}
    return words.get(value) or f"{words[value - value % 10]}-{words[value % 10]}"


def test_a_number_in_words_matches_only_its_own_digits():
    generator = random.Random(0)
    for _ in range(300):
        value = generator.randrange(10 ** generator.randint(1, 9))
        output = f"It is {spell_number(value)}."
        for other in value, value + 1, value % 100, value // 1000:
            assert contains_answer(output, str(other)) == (other == value), (output, other)


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
    ],
)
def test_only_the_text_after_a_reasoning_block_counts(start, end):
    assert contains_answer(f"{start}Rome?{end}Paris", "Paris")
    assert not contains_answer(f"{start}Rome?{end}Paris", "Rome")
    assert not contains_answer(f"{start}Rome?", "Rome")


def test_any_text_contains_itself_in_any_normal_form_but_not_inside_reasoning():
    generator = random.Random(0)
    for _ in range(2000):
        text = "".join(generator.choices("aAIbé 019.,:-+#$%'<(दाि부산東ー👍", k=6)).strip()
        if any(map(str.isalnum, text)):
            assert contains_answer(text, text), text
            assert contains_answer(unicodedata.normalize("NFD", text), text), text
            assert contains_answer(f"<think>no</think>\n{text}", text), text
            assert not contains_answer(f"<think>{text}</think>", text), text
