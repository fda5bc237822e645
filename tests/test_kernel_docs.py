"""The pages about kernels are true to the code."""

import re

from ort_trainer._compile import lowering
from ort_trainer._native.table import KERNELS
from tests.support import ROOT


def page(name):
    return (ROOT / "docs" / "internals" / name).read_text("utf-8")


def test_the_worked_example_quotes_the_code():
    blocks = re.findall(r"```(?:python|c)\n\S+ (\S+).*?\n(.*?)```", page("adding-a-kernel.md"), re.DOTALL)
    assert blocks
    for path, excerpt in blocks:
        assert " ".join(excerpt.split()) in " ".join((ROOT / path).read_text("utf-8").split()), path


def test_every_kernel_and_pass_is_listed():
    listed = set(re.findall(r"`(\w+)`", page("kernels.md")))
    assert set(KERNELS) <= listed
    assert {*lowering.PASSES, *lowering.native.PASSES} <= listed
