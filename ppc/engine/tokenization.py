"""Tokenization in which special-token strings in users' text remain text."""

import re
import secrets
from collections.abc import Callable
from functools import cached_property

from tokenizers import Encoding, Tokenizer

ESCAPE_MARKER = secrets.token_hex(8)  # splits a special-token string until the text is encoded


class LiteralTokenizer:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        tokens = backend.get_added_tokens_decoder().values()
        strings = sorted((token.content for token in tokens if token.special), key=len)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, strings[::-1]))})")

    @cached_property
    def _literal_backend(self) -> Tokenizer:
        """Built on first use, because copying a large vocabulary takes up to a second."""
        backend = Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    def tokenize(self, text: str, add_special_tokens: bool) -> Encoding:
        backend = self._literal_backend if self._special_pattern.search(text) else self._backend
        return backend.encode(text, add_special_tokens=add_special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        return encode_mid_sequence(lambda anchored: self.tokenize(anchored, False).ids, text)

    def escape(self, text: str) -> str:
        """Mark the special-token strings in `text`, so that `encode_template` keeps them text."""
        return self._special_pattern.sub(lambda match: ESCAPE_MARKER.join(match[0]), text)

    def encode_template(self, text: str) -> list[int]:
        """Encode a rendered template, with a special token for each string that is not escaped."""
        if ESCAPE_MARKER not in text:
            return self._backend.encode(text, add_special_tokens=False).ids
        first, *segments = self._special_pattern.split(text)
        token_ids = self.tokenize(first.replace(ESCAPE_MARKER, ""), False).ids
        for special_string, segment in zip(segments[::2], segments[1::2], strict=True):
            token_ids += self._backend.encode(special_string, add_special_tokens=False).ids
            token_ids += self.encode_continuation(segment.replace(ESCAPE_MARKER, ""))
        return token_ids


def encode_mid_sequence(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encode `text` without the space that SentencePiece adds at the start of a sequence."""
    anchor = "0" if text[:1].isspace() else "\n"  # does not merge with the first character
    anchor_ids, token_ids = encode(anchor), encode(anchor + text)
    is_separate = token_ids[: len(anchor_ids)] == anchor_ids
    return token_ids[len(anchor_ids) :] if is_separate else encode(text)
