"""peft's switches, on peft's own layers."""

import peft

from tests.live.twin import assert_same_as_pytorch
from tests.support import mlp


def with_lora():
    return peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))


def test_an_adapter_that_is_turned_off_comes_back():
    def script(run):
        model = run.start(with_lora())
        for _ in range(2):
            run.step()
            with model.disable_adapter():
                run.evaluate()
            run.evaluate()

    assert_same_as_pytorch(script, builds=3)


def test_an_adapter_that_is_merged_counts_once():
    def script(run):
        model = run.start(with_lora())
        for _ in range(2):
            run.step()
            run.evaluate()
            model.merge_adapter()
            run.evaluate()
            model.unmerge_adapter()

    assert_same_as_pytorch(script, builds=3)
