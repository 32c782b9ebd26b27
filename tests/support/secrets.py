"""A secret that needs every kind of JSON escape, its spellings, and a search for its remains."""

import json
import re

from hypothesis import strategies as st

MARK = "Qwyx"
SECRET = f'Zoë "{MARK}"\n/\\\t\'🐤 {MARK}'


def strike(text):
    return text.replace(SECRET, "***")


def spell(text, choose):
    """The inside of a JSON string. `choose` picks one of each character's spellings."""

    def forms(character):
        units = character.encode("utf-16-be").hex()
        codes = [units[at : at + 4] for at in range(0, len(units), 4)]
        plain = json.dumps(character, ensure_ascii=False)[1:-1]
        lower, upper = ("".join(f"\\u{case(c)}" for c in codes) for case in (str, str.upper))
        return [plain, "\\/" if character == "/" else plain, lower, upper]

    return "".join(choose(forms(character)) for character in text)


def spellings(text):
    return st.randoms(use_true_random=True).map(lambda random: spell(text, random.choice))


def is_revealed(text):
    """Whether any number of decodings shows the secret's ASCII core."""
    escape = re.compile(r"\\(?:u([0-9a-fA-F]{4})|\\)")
    while MARK not in text:
        text, count = escape.subn(lambda found: chr(int(found[1] or "5c", 16)), text)
        if not count:
            return False
    return True
