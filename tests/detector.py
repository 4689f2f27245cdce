"""A small two-stage detector with Faster R-CNN's four losses, and a sampler that takes the first candidates.

Each image has its own number of boxes and of samples, and each loss is divided by the whole batch's count.
"""

import torch
from torch import nn
from torch.nn import functional

STRIDE, ANCHOR_SIDES, POOLED_SIDE = 4, (8.0, 16.0), 3
PROPOSALS, SAMPLES = 6, 12


def overlaps(left, right):
    """Intersection over union, for boxes given by their corners."""
    inner = torch.minimum(left[:, None, 2:], right[:, 2:]) - torch.maximum(left[:, None, :2], right[:, :2])
    shared = inner.clamp(min=0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (left, right)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def offsets(boxes, references):
    return (boxes - references) / (references[:, 2:] - references[:, :2]).repeat(1, 2)


def sampled(candidates, boxes):
    """The positive and the negative candidates to train on, and each candidate's nearest box."""
    best, nearest = overlaps(candidates, boxes).max(1)
    positive = torch.where(best >= 0.4)[0][: SAMPLES // 2]
    return positive, torch.where(best < 0.2)[0][: SAMPLES - len(positive)], nearest


def pooled(features, boxes):
    """A grid of bilinear samples in each box, from one image's features."""
    steps = torch.linspace(0, 1, POOLED_SIDE, device=boxes.device, dtype=boxes.dtype)
    grid = torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], torch.cartesian_prod(steps, steps))
    grid = grid * 2 / (STRIDE * features.shape[-1]) - 1
    samples = functional.grid_sample(features[None], grid[None], align_corners=False)
    return samples[0].transpose(0, 1).flatten(1)


class ProposalHead(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.shared = nn.Conv2d(width, width, 3, padding=1)
        self.out = nn.Conv2d(width, 5 * len(ANCHOR_SIDES), 1)

    def forward(self, features):
        out = self.out(self.shared(features).relu()).permute(0, 2, 3, 1).reshape(len(features), -1, 5)
        return out[..., 0], out[..., 1:]


class TwoStageDetector(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.backbone = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(inputs, width, 3, stride, 1), nn.GroupNorm(4, width), nn.GELU())
                for inputs, stride in ((3, 2), (width, 2), (width, 1))
            )
        )
        self.proposer = ProposalHead(width)
        self.box_head = nn.Sequential(nn.Linear(width * POOLED_SIDE**2, 4 * width), nn.GELU())
        self.classifier, self.regressor = nn.Linear(4 * width, classes + 1), nn.Linear(4 * width, 4)

    def forward(self, images, targets):
        features = self.backbone(torch.stack(list(images)))
        scores, shifts = self.proposer(features)
        anchors = self.anchors(features.shape[-1], features.device)
        moved = anchors + 0.1 * shifts.detach() * (anchors[:, 2:] - anchors[:, :2]).repeat(1, 2)
        best = scores.detach().topk(PROPOSALS).indices
        proposals = [torch.cat([each["boxes"], moved[row, best[row]]]) for row, each in enumerate(targets)]
        first_stage = self.proposal_losses(scores, shifts, anchors, targets)
        return first_stage | self.box_losses(features, proposals, targets)

    def anchors(self, side, device):
        centres = STRIDE * (torch.cartesian_prod(*[torch.arange(side, device=device)] * 2).flip(1) + 0.5)
        halves = torch.tensor(ANCHOR_SIDES, device=device)[:, None] / 2
        return torch.cat([centres[:, None] - halves, centres[:, None] + halves], -1).flatten(0, 1)

    def proposal_losses(self, scores, shifts, anchors, targets):
        positives, negatives, wanted = [], [], []
        for row, target in enumerate(targets):
            positive, negative, nearest = sampled(anchors, target["boxes"])
            positives.append(positive + row * len(anchors))
            negatives.append(negative + row * len(anchors))
            wanted.append(offsets(target["boxes"][nearest[positive]], anchors[positive]))
        positive = torch.cat(positives)
        chosen = torch.cat([positive, *negatives])
        is_object = (torch.arange(len(chosen), device=scores.device) < len(positive)).to(scores.dtype)
        error = functional.smooth_l1_loss(shifts.flatten(0, 1)[positive], torch.cat(wanted), reduction="sum")
        return {
            "objectness": functional.binary_cross_entropy_with_logits(scores.flatten()[chosen], is_object),
            "proposals": error / chosen.numel(),
        }

    def box_losses(self, features, proposals, targets):
        regions, classes, wanted = [], [], []
        for image, boxes, target in zip(features, proposals, targets, strict=True):
            positive, negative, nearest = sampled(boxes, target["boxes"])
            regions.append(pooled(image, boxes[torch.cat([positive, negative])]))
            classes += [target["labels"][nearest[positive]] + 1, torch.zeros_like(negative)]
            wanted.append(offsets(target["boxes"][nearest[positive]], boxes[positive]))
        hidden, classes = self.box_head(torch.cat(regions)), torch.cat(classes)
        error = functional.smooth_l1_loss(
            self.regressor(hidden)[classes > 0], torch.cat(wanted), reduction="sum"
        )
        return {
            "classes": functional.cross_entropy(self.classifier(hidden), classes),
            "boxes": error / classes.numel(),
        }
