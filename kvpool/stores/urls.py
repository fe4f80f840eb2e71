"""Turns a store's URL into its client."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from kvpool.errors import WrongStore
from kvpool.stores.objects import Objects, ObjectStore

_OPTIONS = {
    "s3": ("endpoint", "region", "credentials"),
    "mooncake": ("admin_port", "protocol", "devices"),
}
_SHAPES = "s3://BUCKET[/PREFIX] or mooncake://HOST:PORT[/PREFIX]"


class StoreUrl(NamedTuple):
    scheme: str
    authority: str
    prefix: str
    options: dict[str, str]

    def __str__(self) -> str:
        """One spelling, so that replicas can compare theirs."""
        query = urlencode(sorted(self.options.items()), safe=":/,[]")
        return f"{self.scheme}://{self.authority}/{self.prefix}".rstrip("/") + (
            query and f"?{query}"
        )

    @classmethod
    def parse(cls, text: str) -> "StoreUrl":
        """No message repeats the URL, which may hold a secret by mistake."""
        if "@" in text:
            raise WrongStore("the store's URL goes to every client, so it takes no credentials")
        try:
            parts = urlsplit(text.strip())
            pairs = parse_qsl(parts.query, keep_blank_values=True)
        except ValueError:
            raise WrongStore(f"the store's URL must look like {_SHAPES}") from None
        if parts.scheme not in _OPTIONS or not parts.netloc or parts.fragment:
            raise WrongStore(f"the store's URL must look like {_SHAPES}")
        prefix = parts.path.strip("/")
        if prefix and not all(re.fullmatch(r"\w[\w.-]*", s, re.ASCII) for s in prefix.split("/")):
            raise WrongStore("the store's prefix takes letters, digits and . _ - /")
        options = {name.lower(): value.rstrip("/") for name, value in pairs}
        for name in options.keys() - _OPTIONS[parts.scheme]:
            known = ", ".join(_OPTIONS[parts.scheme])
            raise WrongStore(f"the store's URL has no option {name!r}, only {known}")
        return cls(parts.scheme, parts.netloc.lower(), prefix, options)

    def open(self) -> ObjectStore:
        """Connects at the first call."""
        objects: Objects
        try:
            if self.scheme == "s3":
                from kvpool.stores.s3 import S3

                objects = S3(self.authority, **self.options)
            else:
                from kvpool.stores.mooncake import Mooncake

                objects = Mooncake(self.authority, **self.options)
        except ModuleNotFoundError as error:
            command = f"pip install '.[{self.scheme}]' in kvhome's checkout"
            raise WrongStore(f"{self.scheme}:// needs {error.name}: {command}") from error
        except ImportError as error:  # A system library, which the message names.
            raise WrongStore(f"{self.scheme}:// cannot be used here: {error}") from error
        return ObjectStore(objects, self.prefix)
