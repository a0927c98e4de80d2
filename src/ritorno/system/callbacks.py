"""Calls into the user's functions."""

import inspect
from collections.abc import Callable
from typing import Any

from ritorno.system.errors import ConfigError


def with_keywords(function: Callable[..., Any], name: str, *offered: str) -> Callable[..., Any]:
    """`function`, made to accept all `offered` keywords. It gets those that it names, or all if it takes `**kwargs`.

    So a later release can offer more without breaking anyone.
    """
    signature = inspect.signature(function)
    takes_all = any(item.kind is item.VAR_KEYWORD for item in signature.parameters.values())
    taken = [key for key in offered if takes_all or key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        arguments = f"the keywords {', '.join(offered)}" if offered else "no arguments"
        raise ConfigError(f"{name} is called with {arguments}, but: {error}.") from None
    if takes_all:
        return function
    return lambda **keywords: function(**{key: keywords[key] for key in taken})
