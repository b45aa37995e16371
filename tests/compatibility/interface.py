"""Describe the installed version's public interface and stored formats, for comparison with a release's.

Each `describe_*` function returns a snapshot: the names (commands, tables, models) with their members
(flags, columns, fields). The files in `released/` hold one line, `name: member member ...`, per name.
"""

import inspect
import pkgutil
import re
from annotationlib import Format
from importlib import import_module
from pathlib import Path

import click

import caselock

RELEASED = Path(__file__).with_name("released")


def read_snapshot(name):
    """Return the released snapshot `name` as a dictionary of member lists."""
    lines = (RELEASED / f"{name}.txt").read_text("utf-8").splitlines()
    entries = (f"{line} ".partition(": ") for line in lines if line and not line.startswith("#"))
    return {key: members.split() for key, _, members in entries}


def find_removed(released, current):
    """Return the names and members of `released` that `current` lacks. Additions are compatible."""
    removed = [name for name in released if name not in current]
    for name, members in released.items():
        removed += [f"{name}: {member}" for member in members if member not in current.get(name, members)]
    return removed


def describe_parameters(function):
    """Return the parameters of `function` in order, as `name`, `name=default`, `*` or `**name`."""
    descriptions = []
    for parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text[0] == "*" for text in descriptions):
            descriptions.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is not parameter.empty:
            # The repr of a settings object changes whenever its class gains a field.
            is_literal = isinstance(parameter.default, str | int | float | tuple | None)
            text += f"={parameter.default!r}".replace(" ", "") if is_literal else "=..."
        descriptions.append(text)
    return descriptions


def describe_commands(command, path="caselock"):
    """Return the flags, choices and positional arguments (`<1>`, `<2>`) of `command` and its subcommands."""
    members, position = [], 0
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            position += 1
            names = [f"<{position}>"]
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
        members += names
        members += [f"{names[-1]}={choice}" for choice in getattr(parameter.type, "choices", ())]
    commands = {path: members}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            commands |= describe_commands(command.get_command(context, name), f"{path} {name}")
    return commands


def describe_settings():
    """Return the keys and enumerated values of each table of caselock.toml, including every scorer's."""
    from caselock.schemas.settings import Settings
    from caselock.scorers import SCORERS

    tables = {}

    def visit(schema, definitions, table, key):
        if "$ref" in schema:
            schema = definitions[schema["$ref"].rpartition("/")[2]]
        for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            visit(option, definitions, table, key)
        for child in (schema.get("items"), schema.get("additionalProperties")):
            if isinstance(child, dict):
                visit(child, definitions, table, f"{key}.*")
        for value in schema.get("enum", ()):
            tables[table].append(f"{key}={value}".replace(" ", "_"))
        for name, child in schema.get("properties", {}).items():
            subtable = f"{table}.{key}" if key else table
            tables.setdefault(subtable, []).append(name)
            visit(child, definitions, subtable, name)

    scorers = {f"scorer[{kind}]": pkgutil.resolve_name(path) for kind, path in SCORERS.items()}
    for table, model in ({"settings": Settings} | scorers).items():
        schema = model.model_json_schema()
        visit(schema, schema.get("$defs", {}), table, "")
    return tables


def import_modules(pattern):
    """Import and return the modules of caselock whose source matches the regular expression `pattern`."""
    root = Path(caselock.__file__).parent
    return [
        import_module(".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"))
        for path in sorted(root.rglob("*.py"))
        if re.search(pattern, path.read_text("utf-8"), re.MULTILINE)
    ]


def describe_models():
    """Return the serialized field names of every pydantic model, by the model's module and class name."""
    from caselock.schemas.frozen import Frozen

    import_modules(r"^class \w+\(Frozen\)")
    models = Frozen.__subclasses__()
    for model in models:
        models += model.__subclasses__()
    return {
        f"{model.__module__}.{model.__name__}": [
            field.alias or name for name, field in (model.model_fields | model.model_computed_fields).items()
        ]
        for model in models
    }


def describe_flows():
    """Return the parameters of every Prefect flow, by the flow's name, which also names its deployment."""
    modules = import_modules(r"^@flow\b")
    from prefect import Flow

    return {
        flow.name: describe_parameters(flow.fn)
        for module in modules
        for flow in vars(module).values()
        if isinstance(flow, Flow)
    }
