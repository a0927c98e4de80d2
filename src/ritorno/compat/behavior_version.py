"""RETURNN's way for a script to choose the behaviour version."""

from ritorno.dims.behavior import get_version, set_version


class BehaviorVersion:
    get = staticmethod(get_version)

    @staticmethod
    def set(version: int | None) -> None:
        if version is not None:
            set_version(version)
