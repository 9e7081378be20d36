"""The one blur policy for all model output: offensive words are blurred, and nothing else."""

from collections.abc import Sequence

from markupsafe import Markup, escape

from ppc.evaluation.offensive_words import find_offensive_spans, find_offensive_tokens

# static/page.js reveals every element with the same `data-word`.
BLURRED = Markup(
    '<span class="blurred" data-word="{}" tabindex="{}" role="button" '
    'aria-label="Reveal an offensive word">{}</span>'
)


def blur_text(text: str, preceding_text: str = "") -> Markup:
    """Return `text` as HTML."""
    html, position = Markup(), 0
    for start, end in find_offensive_spans(text, preceding_text):
        html += text[position:start] + BLURRED.format(text[start:end].lower(), 0, text[start:end])
        position = end
    return html + text[position:]


def blur_tokens(tokens: Sequence[str], preceding_text: str = "") -> list[Markup]:
    """Return each token as HTML. Only the first token of a blurred word is a tab stop."""
    html = list(map(escape, tokens))
    for start, end in find_offensive_tokens(tokens, preceding_text):
        word = "".join(tokens[start:end]).strip().lower()
        for index in range(start, end):
            text = tokens[index].lstrip()
            space = tokens[index].removesuffix(text)
            html[index] = space + BLURRED.format(word, 0 if index == start else -1, text)
    return html
