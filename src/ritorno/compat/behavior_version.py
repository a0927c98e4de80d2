"""RETURNN's way for a script to choose the behaviour version."""

from ritorno.dims.behavior import get_behavior_version, set_behavior_version


class BehaviorVersion:
    get = staticmethod(get_behavior_version)

    @staticmethod
    def set(version: int | None) -> None:
        if version not in (None, get_behavior_version()):
            set_behavior_version(version)
