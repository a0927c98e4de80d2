"""Module, and the containers of modules."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ritorno.dims import Dim
from ritorno.frontend.nn.parameter import Parameter
from ritorno.frontend.nn.state import State
from ritorno.system.errors import UserError, brief


class Module:
    """Its attributes that are Parameters or Modules belong to it, under their names. A subclass defines `__call__`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UserError(f"{type(self).__name__} cannot be called: an rf.Module defines `__call__`, not `forward`.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State | None:
        """The states of those children that have one."""
        states = {name: child.default_initial_state(batch_dims=batch_dims) for name, child in self.named_children()}
        return State({name: state for name, state in states.items() if state}) or None

    def named_modules(self, *, recurse: bool = True, include_self: bool = True) -> Iterator[tuple[str, Module]]:
        """Breadth first, and a shared module only once."""
        if include_self:
            yield "", self
        seen, waiting = {id(self)}, deque([("", self)])
        while waiting:
            prefix, parent = waiting.popleft()
            for name, member in list(vars(parent).items()):
                if isinstance(member, Module) and id(member) not in seen:
                    seen.add(id(member))
                    yield prefix + name, member
                    if recurse:
                        waiting.append((f"{prefix}{name}.", member))

    def modules(self, *, recurse: bool = True, include_self: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(recurse=recurse, include_self=include_self))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self.named_modules(recurse=False, include_self=False)

    def children(self) -> Iterator[Module]:
        return self.modules(recurse=False, include_self=False)

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """A shared parameter comes once, under its first name."""
        seen = set()
        for path, module in self.named_modules() if recurse else [("", self)]:
            for name, member in list(vars(module).items()):
                if isinstance(member, Parameter) and id(member) not in seen:
                    seen.add(id(member))
                    yield f"{path}.{name}" if path else name, member

    def parameters(self, *, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))


class Functional(Module):
    """A function where a module is needed."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise UserError(f"Expected a module or a function, but got {brief(func)}.")
        self.func = func

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class ModuleList(Module):
    """Takes modules, an iterable of them or a dict. They are named "0", "1", ..., or by the dict's other keys."""

    def __init__(self, *modules: Any) -> None:
        members = modules[0] if len(modules) == 1 and isinstance(modules[0], Iterable) else modules
        for name, module in members.items() if isinstance(members, (Mapping, ModuleList)) else enumerate(members):
            self[str(len(self)) if str(name).isdigit() else str(name)] = module

    def items(self) -> list[tuple[str, Any]]:
        return [(name, member) for name, member in vars(self).items() if isinstance(member, Module)]

    def append(self, module: Any) -> ModuleList:
        self[str(len(self))] = module
        return self

    def extend(self, modules: Iterable[Any]) -> ModuleList:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self.items())

    def __iter__(self) -> Iterator[Any]:
        return (module for _, module in self.items())

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return type(self)(dict(self.items()[key]))
        return getattr(self, key) if isinstance(key, str) else self.items()[key][1]

    def __setitem__(self, key: int | str, module: Any) -> None:
        name = key if isinstance(key, str) else self.items()[key][0]
        setattr(self, name, module if isinstance(module, Module) else Functional(module))

    def __class_getitem__(cls, member_type: Any) -> type:
        return cls  # for annotations such as ModuleList[Linear]


class Sequential(ModuleList):
    """Each member gets the output of the one before, and all get the same keywords."""

    def __call__(self, inp: Any, *, collected_outputs: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        for name, member in self.items():
            inp = member(inp, **kwargs)
            if collected_outputs is not None:
                collected_outputs[name] = inp
        return inp
