"""Pickling, and so deep copying, as versioned state. A pickled model names ``blank`` and none of qatkit's classes."""

import pkgutil
import sys
from importlib.machinery import ModuleSpec
from typing import Any, ClassVar

from torch import Tensor, nn

from qatkit.support.errors import QuantizationError

VERSION = 1

State = dict[str, Any]

_KINDS: dict[str, type["Versioned"]] = {}


class _OldModules:
    """Older pickles name modules that have moved. Python asks here only once no other finder has one."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        return pkgutil.resolve_name("qatkit.migrations:old_module")(name) if name.startswith("qatkit.") else None


sys.meta_path.append(_OldModules())


def blank(kind: str, version: int) -> Any:
    if version > VERSION:
        raise QuantizationError(f"the pickle has format version {version}, and this qatkit reads {VERSION}; upgrade it")
    return object.__new__(class_of(kind))


def class_of(kind: str) -> Any:
    """Return the class that stored data names by its ``kind``."""
    return _KINDS[kind]


class Versioned:
    """An object that lives in a user's model. Its ``kind`` and the keys of its state are a stored format."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def state(self) -> State:
        """Return plain data, tensors, the user's own objects and other versioned ones."""
        return dict(vars(self))

    def restore(self, state: State) -> None:
        """Initialize a blank object. The modules around it may still be blank themselves."""
        vars(self).update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (self.kind, VERSION), {"state": self.state()}

    def __setstate__(self, stored: State) -> None:
        if list(stored) != ["state"]:
            stored = {"state": pkgutil.resolve_name("qatkit.migrations:UPGRADES").get(self.kind, dict)(stored)}
        self.restore(stored["state"])


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers themselves, which an optimizer in the same pickle may share."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def put_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    for path, tensor in tensors.items():
        parent, _, name = path.rpartition(".")
        setattr(module.get_submodule(parent), name, tensor)
