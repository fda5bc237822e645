"""`grid_sample` and `affine_grid` in modules and in files, against PyTorch."""

import itertools

import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.forwards.ways_in import each_way, in_trainer
from tests.onnx_files.files import exported, sgd, weights_of
from tests.support import Lambda

PADDINGS = "zeros", "border", "reflection"


def sampling(modes):
    """Samples far outside the image too."""

    def forward(model, image, grid):
        image, grid = image * model.gain, grid * model.spread
        settings = enumerate(itertools.product(modes, PADDINGS, (False, True)))
        return sum((F.grid_sample(image, grid, *setting) + index).sin().mean() for index, setting in settings)

    return Lambda(forward, gain=torch.ones(1), spread=torch.tensor([1.5]))


def batch(count, sizes, places):
    return torch.randn(count, 2, *sizes), torch.randn(count, *places, len(sizes))


def test_every_mode_and_padding():
    batches = [batch(2, (5, 4), (3, 6)), batch(3, (2, 7), (4, 2)), batch(1, (1, 3), (1, 5))]
    in_trainer(sampling(["bilinear", "nearest", "bicubic"]), batches, tolerance=1e-4)


@pytest.mark.slow
def test_volumes():
    in_trainer(sampling(["bilinear"]), [batch(2, (5, 4, 3), (3, 6, 2)), batch(3, (2, 7, 4), (4, 2, 3))], tolerance=1e-4)


@each_way
def test_a_spatial_transformer_that_starts_as_the_identity(train):
    def forward(model, image):
        loss = 0
        for aligns, padding, locator in zip((False, True), ("zeros", "border"), model.locators, strict=True):
            grid = F.affine_grid(locator(image.mean((2, 3))).view(-1, 2, 3), image.size(), aligns)
            loss = loss + F.grid_sample(image, grid, padding_mode=padding, align_corners=aligns).sin().mean()
        return loss

    locators = nn.ModuleList(nn.Linear(2, 6) for _ in range(2))
    for locator in locators:
        locator.load_state_dict({"weight": torch.zeros(6, 2), "bias": torch.eye(2, 3).flatten()})
    images = [(torch.randn(shape),) for shape in ((3, 2, 28, 13), (2, 2, 7, 9))]
    train(Lambda(forward, locators=locators), images, tolerance=1e-4)


def test_a_penalty_on_gradients_trains_and_exports(tmp_path):
    def forward(model, image, grid):
        image = image * model.gain
        loss = F.huber_loss(F.grid_sample(image, grid, align_corners=False), grid.movedim(-1, 1), reduction="sum")
        (slopes,) = torch.autograd.grad(F.huber_loss(image, image.flip(0), reduction="sum"), image, create_graph=True)
        return loss + slopes.square().mean()

    model, inputs = Lambda(forward, gain=torch.ones(1)), batch(2, (5, 4), (3, 6))
    in_trainer(model, [inputs]).save_as_onnx(tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    (loss,) = session.run(None, {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)})
    assert loss == pytest.approx(model(*inputs).item(), rel=1e-5)


@pytest.mark.parametrize("opset", [16, 20])
def test_a_file(opset):
    def forward(model, image, grid):
        image = model.conv(image)
        grid = grid + model.shift
        if opset == 20:
            grid = F.affine_grid(model.theta * grid[:, :2, :3, 0], (image.shape[0], 2, 3, 6), False) + grid
        settings = zip(("bilinear", "nearest", "bicubic"), PADDINGS, (False, True, False), strict=True)
        return sum(F.grid_sample(image, grid, *setting).sin().mean() for setting in settings)

    model = Lambda(forward, conv=nn.Conv2d(2, 2, 1), shift=torch.randn(2) / 4, theta=torch.randn(2, 3))
    batches = [batch(2, (5, 4), (3, 6)), batch(3, (6, 7), (3, 6))]
    trainer = sgd(exported(model, batches[0], opset, dynamic=[("n", "c", "h", "w"), ("n",)]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for image, grid in batches:
        trainer.train_step(image, grid)
        optimizer.zero_grad()
        model(image, grid).backward()
        optimizer.step()
    trained = {name: torch.as_tensor(weight) for name, weight in weights_of(trainer).items()}
    assert len(trained) == 3 + (opset == 20)
    torch.testing.assert_close(trained, {name: model.state_dict()[name] for name in trained})
