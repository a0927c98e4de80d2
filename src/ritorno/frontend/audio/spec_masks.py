"""SpecAugment (Park et al., 2019): zero out random stretches of time and of features."""

import torch

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.axes import align, axis_of
from ritorno.frontend.ops.masking import length_mask, move
from ritorno.frontend.ops.shape import feature_dim_of
from ritorno.frontend.run_ctx import get_run_ctx


def specaugment(
    x: Tensor,
    *,
    spatial_dim: Dim,
    feature_dim: Dim | None = None,
    global_train_step_dependent: bool = True,
    only_on_train: bool = True,
    max_consecutive_spatial_dims: int = 20,
    max_consecutive_feature_dims: int | None = None,
    num_spatial_mask_factor: int = 100,
    num_masks_per_seq: bool | None = None,
    steps: tuple[int, int, int] = (0, 1000, 2000),
) -> Tensor:
    """More masks are drawn from each of the three training `steps` on.

    At full strength there are 2 to 5 feature masks, each up to a fifth of the features wide by default. Time masks
    number from 2 up to 4 for every `num_spatial_mask_factor` frames, or up to 8 if that is more.
    """
    ctx = get_run_ctx()
    if only_on_train and not ctx.is_train_flag_enabled(func=specaugment):
        return x
    feature_dim = feature_dim or feature_dim_of(x, "feature_dim")
    first, second, third = (int(not global_train_step_dependent or ctx.step >= step) for step in steps)

    # The masks are small, and drawing them on the host spares the device a wait for their number.
    others = x.remaining_dims([spatial_dim, feature_dim])
    raw = x.raw_tensor
    shape = [raw.shape[axis_of(x.dims, dim)] for dim in others]
    num_frames, num_features = raw.shape[axis_of(x.dims, spatial_dim)], raw.shape[axis_of(x.dims, feature_dim)]
    lengths = spatial_dim.get_size_tensor(device="cpu").copy_compatible_to_dims_raw(others).expand(shape)
    if max_consecutive_feature_dims is None:
        max_consecutive_feature_dims = num_features // 5

    hidden = []
    if num_spatial_mask_factor > 0 and max_consecutive_spatial_dims > 0:
        per_sequence = behavior.is_on("masks_per_sequence") if num_masks_per_seq is None else num_masks_per_seq
        basis = lengths if per_sequence else torch.full(shape, num_frames)
        most = (basis // num_spatial_mask_factor).clamp(min=2) * (first + second + 2 * third)
        counts = _between(basis.clamp(max=second + third), most.minimum(basis))
        hidden.append((spatial_dim, _stretches(lengths, num_frames, counts, max_consecutive_spatial_dims)))
    if max_consecutive_feature_dims > 0:
        counts = _between(torch.full(shape, second + third), 2 * first + second + 2 * third)
        everywhere = torch.full(shape, num_features)
        hidden.append((feature_dim, _stretches(everywhere, num_features, counts, max_consecutive_feature_dims)))
    for dim, mask in hidden:
        raw = raw.masked_fill(align(move(mask, raw.device), (*others, dim), x.dims), 0)
    return x.with_raw(raw)


def _between(low: torch.Tensor, high: torch.Tensor | int) -> torch.Tensor:
    """Uniform integers, both ends included."""
    return low + (torch.rand(low.shape, dtype=torch.float64) * (high - low + 1)).long()


def _stretches(lengths: torch.Tensor, width: int, counts: torch.Tensor, longest: int) -> torch.Tensor:
    """[..., width], true on `counts` stretches in each row. They start at different positions within its length."""
    real = length_mask(lengths, width)
    most = min(int(counts.max()), width)
    starts = torch.rand(real.shape).masked_fill(~real, -1).topk(most).indices
    sizes = torch.randint(1, longest + 1, starts.shape) * length_mask(counts, most)
    offsets = torch.arange(width) - starts.unsqueeze(-1)
    return ((offsets >= 0) & (offsets < sizes.unsqueeze(-1))).any(-2) & real
