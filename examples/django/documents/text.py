"""The work itself, which knows nothing of Django or Postroad."""

import re
import textwrap
from difflib import SequenceMatcher

PAGE_LENGTH = 3000


def split_pages(text: str) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), PAGE_LENGTH)


def key_sentence(page: str) -> str:
    """The sentence that is most like all the others. This keeps a core busy, as OCR would."""
    sentences = re.split(r"(?<=[.!?]) ", page)

    def likeness(sentence: str) -> float:
        return sum(SequenceMatcher(None, sentence, other, False).ratio() for other in sentences)

    return max(sentences, key=likeness)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
