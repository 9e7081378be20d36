"""The library's error messages name Python parameters. The page shows its own labels instead."""

import re

SUBSTITUTIONS = {  # applied in order
    r"No row has (?:toward|away)_label=": "No row has the label ",
    r" Error while deserializing.*": "",
    r"(?<![\w'])max_new_tokens\b": "Length",
    r"(?<![\w'])top_p\b": "Top-p",
    r"^omega\b": "ω",
    r"^samples\b": "Samples per opening",
    r"\bcontext_length=(\d+)": r"the model's context length of \1",
    r"\bThe source text of soft\b": "The prompt",
    r"^soft (?:has no source_text|must be a SoftPrompt with its source_text),?": (
        "This soft prompt does not carry its text"
    ),
    r"\bsource_text\b": "text",
    r"^parts must be a list with\b": "Add",
    r", not None\.$": ", and is empty.",
}


def reword_error(message: object) -> str:
    text = str(message)
    for pattern, replacement in SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    return re.sub(r"^(?:temperature|seed|prompt|opening)\b", lambda word: word[0].title(), text)
