"""Tells the user what their model does in PyTorch, and a step will not do."""

from ort_trainer._base.validation import warn
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.mode_watch import differ_in_effect
from ort_trainer._torch.watch.places import listed
from ort_trainer._torch.watch.walk import Walk


class BuildWarnings:
    """Gives each warning once for a trainer."""

    def __init__(self) -> None:
        self._named_records: set[str] = set()
        self._has_warned_of_mode = False

    def of_records(self, functional: FunctionalModel) -> None:
        """Warns of lists and hooks in which the forward keeps values for the user."""
        if records := [name for name in functional.python.records if name not in self._named_records]:
            self._named_records.update(records)
            run = "step" if functional.caller is None else "call"
            warn(
                f"{run.title()}s do not run the model's Python, so {listed(records)} will record nothing from them. "
                f"To see a value in each {run}, return it from the forward or keep it in a buffer."
            )

    def needs_mode_test(self, functional: FunctionalModel) -> bool:
        """Tells whether a step switches a model that is in eval() mode, which may matter and be news to the user."""
        if self._has_warned_of_mode or not functional.training or not functional.is_switched():
            return False
        python = functional.python
        modes = functional.module_state.modes()
        return not python.switch_is_plain or differ_in_effect(functional, modes, python.reads, not python.varying)

    def of_mode(self, ablation: Ablation) -> None:
        """Runs the model in eval() mode too, and warns if that differs."""
        if ablation.is_same_with(keep_eval_mode=True):
            return
        self._has_warned_of_mode = True
        warn(
            "The model is in eval() mode, but train_step runs it as after model.train(), and that changes what it "
            "computes. Call model.train() first, or set the option utils.keep_eval_mode to train in eval() mode."
        )

    def of_cut_gradients(self, functional: FunctionalModel) -> None:
        """Warns of tensors that the forward reads, and that were computed with gradients before the step."""
        if cut := functional.python.cut_buffers:
            warn(
                f"The forward puts a value with a gradient into {listed(map(repr, cut))}, but a loss gets none from "
                "there. Store value.detach(), or return the value, or keep it in an attribute that is no buffer."
            )
        computed = {id(tensor) for tensor in functional.state.values() if tensor.grad_fn is not None}
        if not computed or not functional.training or functional.caller is not None:
            return
        places = Walk(functional.roots(), functional.python.reads).places.values()
        described = [repr(name) for name in functional.module_state.tensors if id(functional.state[name]) in computed]
        described += [place.describe() for place in places if id(place.value) in computed]
        warn(
            f"No gradient flows back through {listed(described) or 'a tensor'}, which was computed outside the step. "
            "To train what computed it, make that a part of the model; otherwise detach it."
        )
