"""Every name that users' configs and programs can use. Run it to print the current release's."""

import dataclasses
import inspect
import json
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
            yield f"key {prefix}{name}"
            yield from (f"key {prefix}{name}={choice}" for form in forms for choice in form.get("enum", ()))

    return walk(schema, "")


def flags(command, words):
    yield from (f"{words} {option}" for parameter in command.params for option in parameter.opts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{words} {name}")


def api():
    for name in trainer.__all__:
        member = getattr(trainer, name)
        yield f"trainer.{name}"
        if dataclasses.is_dataclass(member):
            yield from (f"trainer.{name}.{field.name}" for field in dataclasses.fields(member))
        elif inspect.isfunction(member):
            yield from (f"trainer.{name}({parameter})" for parameter in inspect.signature(member).parameters)


def plugin_surface():
    for module in (plugins, testing):
        for name in module.__all__:
            yield f"plug-in {name}"
            exported = getattr(module, name)
            if inspect.isclass(exported):
                members = {*vars(exported).get("__annotations__", {}), *vars(exported)}
                yield from (f"plug-in {name}.{member}" for member in members if not member.startswith(("_", "test_")))


def names():
    configs = (f"config {file.name}" for file in (Path(trainer.__file__).parents[1] / "configs").glob("*.yaml"))
    return {*config_keys(), *configs, *flags(typer.main.get_command(app), "steadytune"), *api(), *plugin_surface()}


if __name__ == "__main__":
    print(json.dumps(sorted(names()), indent=0))
