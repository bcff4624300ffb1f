"""The text of URLs: the links of a chain such as `zip://a::https://b`, and the secrets in them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")

_USERINFO = re.compile(
    r"(?<=://)(?:[^/?@]*:(?!:)[^/?]*@"  # user:password@
    r"|[^/@:\[]*:(?!:|\d*(?:[/?#]|$))(?:(?!::)[^@])*@)"  # The same, with a bare `/` or `?` in it.
    # Over HTTP a lone name may be a token. Elsewhere it is an account, or an Azure container.
    r"|(?:(?<=http://)|(?<=https://))[^/?]*@",
    re.IGNORECASE,
)
_WEB_QUERY = re.compile(r"(https?://[^?#]*(?:#[^?=]*(?=\?|$))?)([?#].*|$)", re.I | re.DOTALL)
_STORE_QUERY = re.compile(r"\?(?!versionId=[^&]*$)[\w.%-]+=(?:(?!::)[^*])*(?=::|$)")
"""On a store, `?` is also a wildcard and a character of names. A query starts with `name=`."""

_PUBLIC_OPTIONS = frozenset({"cache_storage", "endpoint_url", "host", "mode", "region_name"})
_SHORTEST_SECRET = 4

CACHES = frozenset({"blockcache", "cached", "filecache", "simplecache"})
ARCHIVES = frozenset({"libarchive", "tar", "zip"})
WEB = frozenset({"http", "https"})


def is_url(path: str) -> bool:
    """Whether `path` is for fsspec."""
    return "://" in path and _URL.match(path) is not None


def protocol(url: str) -> str:
    """That of the first link."""
    return url.partition(":")[0]


def split_chain(url: str) -> tuple[str, str]:
    """The first link, and the URL of the rest, which is empty if there is none."""
    if protocol(url) in WEB:  # Nothing lies behind it, and an IPv6 address has `::` too.
        return url, ""
    first, _, rest = url.partition("::")
    if rest and not is_url(rest):  # It ends in a local path.
        *caches, path = rest.split("::")
        rest = "::".join([*caches, f"file://{path}"])
    return first, rest


def split_query(link: str) -> tuple[str, str]:
    """A link without its query, and the query with its `?`."""
    if web := _WEB_QUERY.match(link):
        return web[1], web[2]
    query = _STORE_QUERY.search(link)
    return (link[: query.start()], query[0]) if query else (link, "")


def shown(path: str) -> str:
    """`path` for messages and checkpoints: without the parts of a URL that can hold a secret."""
    if not is_url(path):
        return path
    return _STORE_QUERY.sub("", _WEB_QUERY.sub(r"\1", _USERINFO.sub("", path)))


def redacted(text: str, url: str, options: Mapping[str, Any] | None) -> str:
    """Another library's message, without the secrets of this URL, its options or any other URL."""
    from urllib.parse import unquote  # Not at the top, so that importing stays quick.

    text = re.sub(r"[a-zA-Z][\w+.-]+://\S+", lambda found: shown(found[0]), text)
    hidden = [*_USERINFO.findall(url), *_STORE_QUERY.findall(url)]
    hidden += [query for _, query in _WEB_QUERY.findall(url)]
    words = {word for part in hidden for word in re.split(r"[:@/]|[?&#](?:[\w.-]+=)?", part)}
    words |= set(map(unquote, words))
    words |= {word for value in _option_texts(options) for word in value.split()}
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, "***")
    return text


def _option_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode("latin-1")
    elif isinstance(value, Mapping):
        for key, each in value.items():
            if key not in _PUBLIC_OPTIONS:
                yield from _option_texts(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _option_texts(each)


def split_options(url: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the first link, and those of the rest.

    As in fsspec, a link's options stand under its protocol, and all others are the first link's.
    """
    later, rest = set(), split_chain(url)[1]
    while rest:
        later.add(protocol(rest))
        rest = split_chain(rest)[1]
    own = {key: value for key, value in options.items() if key not in later}
    nested = own.pop(protocol(url), {})
    return {**nested, **own}, {key: options[key] for key in later if key in options}


def without_caches(url: str, options: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """What lies behind the caches at the start of a chain, and its options."""
    while protocol(url) in CACHES and (rest := split_chain(url)[1]):
        url, options = rest, split_options(url, options)[1]
    return url, options
