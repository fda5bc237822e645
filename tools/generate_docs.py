"""Writes the API reference, the command reference and the table of operators from the source."""

import collections
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import griffe
import onnx

from ort_trainer._cli import cli
from ort_trainer._compile.autodiff import RULES
from ort_trainer._compile.autodiff.rules import derivative

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "docs" / "reference"
NOTICE = "<!-- Written by tools/generate_docs.py. Edit the source, and run that again. -->"
SUBMODULES = {
    "huggingface": "Trainers for Hugging Face",
    "optim": "Optimizer configs and schedules",
    "amp": "Loss scalers",
    "checkpoint": "Checkpoint files",
}


def pages() -> dict[Path, str]:
    """Returns the text that each generated page should have."""
    operators = REFERENCE / "operators.md"
    return {
        REFERENCE / "api.md": "\n\n".join(api_page()) + "\n",
        REFERENCE / "commands.md": "\n\n".join(commands_page()) + "\n",
        operators: re.sub(r"\| Family \|.*(\n\|.*)*", operator_table(), operators.read_text("utf-8")),
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def bullets(meanings: dict[str, str]) -> str:
    return "\n".join(f"- `{name}`: {unwrap(meaning)}" for name, meaning in meanings.items())


def unwrap(text: str) -> str:
    """Puts each paragraph on one line."""
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))


def api_page() -> Iterator[str]:
    package: Any = griffe.load("ort_trainer", search_paths=[ROOT], docstring_parser="google", allow_inspection=False)
    names = [name for name in package.exports if name not in SUBMODULES]
    errors = [name for name in names if name.endswith("Error")]
    yield from ("# API", NOTICE, "Import these names from `ort_trainer`.", "## The trainer")
    for name in names:
        if name not in errors:
            yield from describe(name, package[name])
    for module, title in SUBMODULES.items():
        yield f"## {title}"
        for name in sorted(package[module].exports, key=lambda name: name.endswith("Scheduler")):
            item = package[module][name]
            if not item.is_module and item.has_docstring:
                yield from describe(f"{module}.{name}", item)
    yield "## Errors"
    yield table(["Error", "Derives from", "Meaning"], [error_row(package[name]) for name in errors])


def error_row(error: Any) -> list[str]:
    bases = ", ".join(f"`{base}`" for base in error.bases)
    return [f"`{error.name}`", bases, unwrap(error.docstring.value)]


def describe(name: str, item: Any, level: int = 3) -> Iterator[str]:
    """Yields the section of a function or a class. Members without a docstring are left out."""
    yield f"{'#' * level} `{name}`"
    if item.is_function or item.parameters:
        yield f"`{signature(item)}`"
    for section in item.docstring.parsed:
        if section.kind is griffe.DocstringSectionKind.text:
            yield unwrap(section.value)
        elif section.kind is griffe.DocstringSectionKind.parameters:
            yield bullets({entry.name: entry.description for entry in section.value})
        else:
            yield from (f"{section.kind.value.title()}: {unwrap(entry.description)}" for entry in section.value)
    members = [member for member in item.members.values() if member.has_docstring and member.name[0] != "_"]
    attributes = {member.name: member.docstring.value for member in members if member.is_attribute}
    if attributes:
        yield bullets(attributes)
    for member in members:
        if not member.is_attribute:
            yield from describe(f"{name}.{member.name}", member, level=4)


def signature(item: Any) -> str:
    """Returns how a function or a class is called. Annotations are left out, since they name private types."""
    parameters = []
    for parameter in item.parameters:
        if parameter.name == "self":
            continue
        if parameter.kind is griffe.ParameterKind.var_positional:
            parameters.append(f"*{parameter.name}")
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            parameters.append(f"**{parameter.name}")
        else:
            has_star = any(earlier.startswith("*") for earlier in parameters)
            if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
                parameters.append("*")
            parameters.append(f"{parameter.name}={parameter.default}" if parameter.default else parameter.name)
    return f"{item.name}({', '.join(parameters)})"


def commands_page() -> Iterator[str]:
    yield from ("# Commands", NOTICE)
    yield (
        "`python -m ort_trainer` is the same as `ort-trainer`. In a clone, `tools/convert_model.py` and "
        "`tools/inspect_checkpoint.py` run `convert` and `inspect`. A missing or unreadable file gives one message on "
        "stderr and status 1, and Ctrl-C gives status 130. Control characters from a file are spelled out, and never "
        "reach the terminal."
    )
    for name, command in sorted(cli.commands.items()):
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield from (f"## {name}", f"`ort-trainer {name} {usage}`")
        yield unwrap(inspect.cleandoc(command.help or ""))
        options = [option_line(option) for option in command.params if isinstance(option, click.Option)]
        if options:
            yield "\n".join(options)


def option_line(option: click.Option) -> str:
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    sentences = [re.sub(r"\[default: (.*)\]", r"Default: \1.", option.help or "")]
    if isinstance(option.type, click.Choice):
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in option.type.choices)}.")
    if option.multiple:
        sentences.append("Repeatable.")
    default = option.to_info_dict()["default"]
    if option.required:
        sentences.append("Required.")
    elif default is True:
        sentences.append("On by default.")
    elif default is not None and not option.is_flag:
        sentences.append(f"Default: `{default}`.")
    return f"- {names}: {unwrap(' '.join(sentences))}"


def operator_table() -> str:
    families = collections.defaultdict(list)
    for op_type, rule in sorted(RULES.items()):
        if not onnx.defs.has(op_type):  # it exists only inside the trainer
            continue
        family = "elementary" if rule.__module__ == derivative.__module__ else rule.__module__.rpartition(".")[2]
        families[family].append(op_type)
    return table(["Family", "ONNX operators"], [[family, ", ".join(families[family])] for family in sorted(families)])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
