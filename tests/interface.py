"""Everything that users' configs and programs can name, as flat JSON. Run it to print the current release's."""

import dataclasses
import enum
import inspect
import json
import typing
from pathlib import Path

import typer

import trainer
from trainer import plugins, testing
from trainer.cli.commands import app


def config_keys():
    schema = trainer.Config.model_json_schema()

    def walk(section, prefix):
        for name, field in section["properties"].items():
            forms = field.get("anyOf", [field])
            links = [link for form in forms if (link := form.get("items", form).get("$ref"))]
            if links:
                yield from walk(schema["$defs"][links[0].rpartition("/")[2]], f"{prefix}{name}.")
                continue
            yield f"key {prefix}{name}", "required" if name in section.get("required", ()) else field.get("default")
            yield from ((f"key {prefix}{name}={choice}", True) for form in forms for choice in form.get("enum", ()))

    return dict(walk(schema, ""))


def flags():
    def choices(hint):
        return (
            list(hint)
            if isinstance(hint, enum.EnumType)
            else [c for arg in typing.get_args(hint) for c in choices(arg)]
        )

    def walk(command, words):
        hints = typing.get_type_hints(command.callback) if command.callback else {}
        for parameter in command.params:
            for option in parameter.opts:
                yield f"{words} {option}", "required" if parameter.required else parameter.default
                yield from ((f"{words} {option}={choice}", True) for choice in choices(hints.get(parameter.name)))
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from walk(subcommand, f"{words} {name}")

    return dict(walk(typer.main.get_command(app), "steadytune"))


def api():
    names = {}
    for name in trainer.__all__:
        member = getattr(trainer, name)
        names[f"trainer.{name}"] = True
        if dataclasses.is_dataclass(member):
            names |= {f"trainer.{name}.{field.name}": at for at, field in enumerate(dataclasses.fields(member))}
        elif inspect.isfunction(member):
            for at, parameter in enumerate(inspect.signature(member).parameters.values()):
                place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else at
                default = "required" if parameter.default is parameter.empty else parameter.default
                names[f"trainer.{name}({parameter.name})"] = [place, default]
        elif issubclass(member, BaseException):
            names |= {f"trainer.{name} is a {base.__name__}": True for base in member.__mro__[1:-1]}
    return names


def plugin_surface():
    classes = [getattr(module, name) for module in (plugins, testing) for name in module.__all__]
    names = {f"plug-in {own.__name__}": True for own in classes}
    for own in filter(inspect.isclass, classes):
        members = vars(own).get("__annotations__", {}).keys() | vars(own).keys()
        for name in (name for name in members if not name.startswith(("_", "test_"))):
            member = vars(own).get(name, True)
            signature = list(inspect.signature(member).parameters) if inspect.isfunction(member) else None
            names[f"plug-in {own.__name__}.{name}"] = signature or (True if callable(member) else member)
    return names


def interface():
    configs = {f"config {file.name}": True for file in (Path(trainer.__file__).parents[1] / "configs").glob("*.yaml")}
    return json.loads(json.dumps(config_keys() | configs | flags() | api() | plugin_surface(), default=str))


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(interface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
