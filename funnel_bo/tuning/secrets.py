"""Keeping passwords and tokens out of messages."""

import re

_URL_PASSWORD = re.compile(r"(?P<user>[\w+.-]+:/*[^\s:/@'\"]*:)[^\s'\"]*@")
_SECRET_NAME = r"(?:password|passwd|secret|credentials?|(?:access|api|private)_?key|(?<![a-z])token)(?![a-z])"
_SECRET_VALUE = re.compile(rf"(?P<name>{_SECRET_NAME}['\"]?\s*=\s*).+", re.IGNORECASE)


def names_a_secret(name: str) -> bool:
    return re.search(_SECRET_NAME, name, re.IGNORECASE) is not None


def redacted(text: object) -> str:
    """Without the password of any URL, or the rest of any line that sets something named like a secret."""
    return _SECRET_VALUE.sub(r"\g<name>***", _URL_PASSWORD.sub(r"\g<user>***@", str(text)))
