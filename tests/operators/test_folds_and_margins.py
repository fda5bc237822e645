"""Operators whose decompositions depend on their arguments or their data, against PyTorch."""

import torch
from torch.nn import functional as F

from tests.forwards.ways_in import each_way, in_trainer
from tests.support import Lambda


def test_patches_that_lie_side_by_side_or_overlap():
    def forward(model, x):
        x = x * model.scale
        images = [F.fold(x, size, (2, 3), stride=(2, 3)) for size in ((8, 9), (9, 11))]
        images += [F.fold(x[0], (8, 9), (2, 3), stride=(2, 3)), F.fold(x, (5, 5), (2, 3))]
        return sum((y + torch.arange(y.shape[-1])).cumsum(-2).sin().mean() for y in images)

    in_trainer(Lambda(forward, scale=torch.randn(12, 12)), [(torch.randn(count, 12, 12),) for count in (2, 3)])


def test_patches_of_images_of_any_size():
    def forward(model, x):
        x = x * model.scale
        patches = [F.unfold(image, (2, 3), stride=(2, 3)) for image in (x, x[0])]
        return sum(y.cumsum(-1).cumsum(-2).sin().mean() for y in patches)

    batches = [(torch.randn(shape),) for shape in ((2, 3, 8, 9), (3, 3, 7, 14))]
    in_trainer(Lambda(forward, scale=torch.randn(3, 1, 1)), batches)


@each_way
def test_margins_for_any_number_of_labels(train):
    def forward(model, x, labels):
        x = x * model.scale
        each = F.multilabel_margin_loss(x, labels, reduction="none")
        return each.sin().sum() + F.multilabel_margin_loss(x, labels) + F.multilabel_margin_loss(x[0], labels[0])

    lists = [[2, 2, -1, 1], [-1, 0, 0, 0], [3, 1, 0, 2]], [[-1] * 4] * 2, [[-1] * 4, [1, -1, -1, -1]]
    train(Lambda(forward, scale=torch.randn(4)), [(torch.randn(len(rows), 4), torch.tensor(rows)) for rows in lists])
