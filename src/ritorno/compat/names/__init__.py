"""Which `returnn.*` modules there are, and what each holds. Nothing is imported before it is asked for."""

from ritorno.compat.names import data, files, legacy, models, training
from ritorno.compat.names.models import FILES, SAME_MODULES

__all__ = ["FILES", "MODULES", "SAME_MODULES"]

# For each module that is not Ritorno's own under a second name: where its names are, and those names.
MODULES: dict[str, dict[str, str]] = {"returnn": {"ritorno": "__file__ __version__"}}

for _topic in (data, files, legacy, models, training):
    for _module, _homes in _topic.MODULES.items():
        _known = MODULES.setdefault(_module, {})
        _known |= {home: f"{_known.get(home, '')} {names}" for home, names in _homes.items()}
        while (_module := _module.rpartition(".")[0]) and _module not in SAME_MODULES:
            MODULES.setdefault(_module, {})
