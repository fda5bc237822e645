"""Prints the table of docs/operators.md from the gradient rules."""

import collections

import onnx

from ort_trainer._compile.autodiff import RULES
from ort_trainer._compile.autodiff.rules import derivative


def main() -> None:
    families = collections.defaultdict(list)
    for op_type, rule in sorted(RULES.items()):
        if onnx.defs.has(op_type):  # the others exist only inside the trainer
            module = "elementary" if rule.__module__ == derivative.__module__ else rule.__module__.rpartition(".")[2]
            families[module].append(op_type)
    print("| Family | ONNX operators |\n|---|---|")
    for family, op_types in sorted(families.items()):
        print(f"| {family} | {', '.join(op_types)} |")


if __name__ == "__main__":
    main()
