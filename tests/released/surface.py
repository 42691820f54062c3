"""The public names, their signatures and the commands' options, as plain data."""

import inspect

import typer

import qatkit
from qatkit.cli.app import app


def _parameters(function):
    def one(p):
        default = "" if p.default is p.empty else f"={getattr(p.default, '__name__', None) or repr(p.default)}"
        return f"{p.kind.name.lower()} {p.name}{default}"

    return [one(p) for p in inspect.signature(function).parameters.values() if p.name != "self"]


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("qatkit")]
    return {name: getattr(kind, name) for base in ours for name in vars(base) if not name.startswith("_")}


def describe():
    """Return the parameters of everything that can be called, and an empty list for each other name."""
    found = {}
    for module in (qatkit, qatkit.nn, qatkit.ops, qatkit.ops.paddle, qatkit.passes):
        public = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
        for name, value in public.items():
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            found[name] = _parameters(value) if callable(value) and not is_error else []
            for member, held in _members(value).items() if inspect.isclass(value) else ():
                found[f"{name}.{member}"] = _parameters(held) if inspect.isfunction(held) else []
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            default = getattr(option.default, "value", option.default)
            found[f"qatkit {name} {option.name}"] = [*option.opts, *option.secondary_opts, f"={default}"]
    return found
