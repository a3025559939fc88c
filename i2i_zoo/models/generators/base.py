"""The generator contract. B is the batch size, and images are (B, channels, H, W) in [-1, 1]."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.condition import Condition, encode_domain
from i2i_zoo.structures.pixels import convert_channels

Stages = Iterator[tuple[str, Tensor]]


class Translation(NamedTuple):
    """The result of a generator's forward pass.

    Attributes:
        image: The output, (B, out_channels, H, W) in [-1, 1].
        masks: The focus head's masks, (B, num_masks, H, W) in [0, 1]; None without a focus head.
        taps: The requested feature maps, each (B, C, h, w).
    """

    image: Tensor
    masks: Tensor | None
    taps: list[Tensor]


# Called as `sample(noise)` or `sample(noise, condition)`.
Sampler = Callable[..., Translation]


class Generator(nn.Module, ABC):
    """Maps images to images of the same height and width, optionally conditioned on noise, a style code or a domain.

    A subclass sets `tap_channels` and `default_taps`, and implements `stages`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        focus: A head, such as FocusHead, that blends the generator's output with its input through masks.

    Attributes:
        raw_channels: The channels of the output that `stages` yields: `out_channels`, or the focus head's input.
        tap_channels: The channels of each feature map (tap) that `stages` yields, by name.
        default_taps: The taps that a method uses unless its config names others.
        noise_dim: The length of one image's noise vector; 0 for none.
        style_dim: The length of one image's style code; 0 for none. See `sample_style`.
        num_domains: The number of target domains to choose from; 0 if the generator has one fixed target.
        default_domain: The index of the target domain in a call that gives none. None makes such a call an error.
        size_multiple: The input's height and width must be multiples of this.
        min_size: The minimum height and width of the input.
        is_inverted: Whether `run` negates its input, and whether it negates its output. See `bind_polarity`.
    """

    tap_channels: dict[str, int]
    default_taps: tuple[str, ...]
    noise_dim: int = 0
    style_dim: int = 0
    num_domains: int = 0
    default_domain: int | None = None
    size_multiple: int = 1
    min_size: int = 1
    is_inverted: tuple[bool, bool] = (False, False)
    _stages_take_condition = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._stages_take_condition = "condition" in inspect.signature(cls.stages).parameters

    def __init__(self, in_channels: int = 3, out_channels: int = 3, focus: Cfg | None = None) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.focus = None if focus is None else MODELS.build(focus, default_args=dict(channels=out_channels))
        self.raw_channels = out_channels if self.focus is None else self.focus.in_channels

    @abstractmethod
    def stages(self, image: Tensor, noise: Tensor | None, condition: Condition | None = None) -> Stages:
        """Yield `(name, feature_map)` for each tap as soon as it is computed, and finally `("output", raw_image)`.

        Args:
            image: The input, with `in_channels` channels. The output has `raw_channels`, and is in [-1, 1].
            noise: (B, noise_dim), or None if `noise_dim` is 0.
            condition: The result of `resolve_condition`. A generator without a style code or a domain omits this
                parameter.
        """

    def draw_noise(self, image: Tensor) -> Tensor | None:
        """Return (B, noise_dim) standard normal noise for the batch `image`, or None if `noise_dim` is 0."""
        return image.new_empty(len(image), self.noise_dim).normal_() if self.noise_dim else None

    def create_seeded_noise(self, seeds: Sequence[int], image: Tensor) -> Tensor | None:
        """Like `draw_noise`, but with one vector for each of `seeds`, which determines it on any device."""
        vectors = [torch.randn(self.noise_dim, generator=torch.Generator().manual_seed(int(seed))) for seed in seeds]
        return torch.stack(vectors).to(image) if self.noise_dim else None

    def sample_style(self, noise: Tensor | None, domain: Tensor | None) -> Tensor:
        """Return the (B, style_dim) style codes to use when the caller gives none.

        They are the last `style_dim` entries of `noise`, which is MUNIT's standard normal prior. So seeds, samples and
        exports work for styles as they do for noise. Override this for a mapping network, which may use `domain`.
        """
        if noise is None or noise.shape[1] < self.style_dim:
            raise UserError(f"{type(self).__name__} samples styles from its noise, so noise_dim must be >= style_dim.")
        return noise[:, -self.style_dim :]

    def resolve_condition(self, image: Tensor, noise: Tensor | None, condition: Condition | None) -> Condition:
        """Validate `condition` for the batch `image`, and return it in the form that `stages` receives.

        Its `style` is (B, style_dim), and its `domain` is (B, num_domains) floats. Each is None if that size is 0.
        """
        name, (style, domain) = type(self).__name__, condition or Condition()
        if not self._stages_take_condition and (style is not None or domain is not None):
            raise UserError(f"{name} takes no style or domain, because its `stages` has no parameter `condition`.")
        if domain is None and self.default_domain is not None:
            domain = image.new_full((image.shape[0],), self.default_domain, dtype=torch.long)
        if self.num_domains and domain is None:
            raise UserError(
                f"{name} has num_domains={self.num_domains}, so it needs condition=Condition(domain=...). "
                "A method or command that gives no target domain cannot use it."
            )
        if domain is not None:
            domain = encode_domain(domain, self.num_domains, image.dtype) if self.num_domains else domain
            _check_condition_shape(name, "domain", domain, image.shape[0], "num_domains", self.num_domains)
        if style is None and self.style_dim:
            style = self.sample_style(noise, domain)
        if style is not None:
            _check_condition_shape(name, "style", style, image.shape[0], "style_dim", self.style_dim)
        return Condition(style, domain)

    def bind_domain(self, index: int) -> Self:
        """Return a generator for inference that shares this one's layers, and whose `default_domain` is `index`."""
        return self._create_view(default_domain=index)

    def bind_polarity(self, is_input_inverted: bool, is_output_inverted: bool) -> Self:
        """Return a generator for inference that shares this one's layers, for domains that trained as negatives."""
        is_inverted = is_input_inverted, is_output_inverted
        return self if is_inverted == self.is_inverted else self._create_view(is_inverted=is_inverted)

    def _create_view(self, **attributes: Any) -> Self:
        view = copy.copy(self)
        # `eval()` on the owner of this generator reaches the shared layers, but not the copy's own flag.
        vars(view).update(attributes, training=False)
        return view

    def features(
        self, image: Tensor, names: Sequence[str], noise: Tensor | None = None, condition: Condition | None = None
    ) -> list[Tensor]:
        """Return the taps `names` of `image`, which may have either domain's channels. Later stages do not run."""
        self.check_size(*image.shape[2:])
        image = convert_channels(image, self.in_channels)
        noise = self.draw_noise(image) if noise is None else noise
        if condition is not None or self._takes_condition:
            condition = self.resolve_condition(image, noise, condition)
        stages = self.stages(image, noise, condition=condition) if self._takes_condition else self.stages(image, noise)
        return self._collect_taps(stages, names)

    def run(
        self, image: Tensor, noise: Tensor | None = None, taps: Sequence[str] = (), condition: Condition | None = None
    ) -> Translation:
        """Like `forward`, but also return the masks and the feature maps named by `taps`."""
        image = -image if self.is_inverted[0] else image
        translation = self._create_translation(image, *self.features(image, ["output", *taps], noise, condition))
        return translation._replace(image=-translation.image) if self.is_inverted[1] else translation

    def sampler(self, image: Tensor, taps: Sequence[str] = ()) -> Sampler:
        """Return `run` as a function of the noise and the condition. A subclass may cache what neither affects."""
        if self.noise_dim or self._takes_condition:
            return lambda noise, condition=None: self.run(image, noise, taps, condition)
        translation = self.run(image, None, taps)
        return lambda noise, condition=None: self.run(image, noise, taps, condition) if condition else translation

    def forward(self, image: Tensor, noise: Tensor | None = None, condition: Condition | None = None) -> Tensor:
        """Translate `image`, whose size must pass `check_size`. If `noise` is None, it is drawn."""
        return self.run(image, noise, condition=condition).image

    def translate(self, image: Tensor, noise: Tensor | None = None, condition: Condition | None = None) -> Translation:
        """Like `run` for any height and width: the input is padded to a valid size, and the output is cropped."""
        height, width = image.shape[2:]
        output, masks, _ = self.run(self.pad_to_valid_size(image), noise, condition=condition)
        return Translation(output[..., :height, :width], None if masks is None else masks[..., :height, :width], [])

    def pad_to_valid_size(self, image: Tensor) -> Tensor:
        """Return `image` with its last row and column repeated until it passes `check_size`."""
        multiple = self.size_multiple
        padding: list[Any] = [
            (torch.sym_max(side, self.min_size) + multiple - 1) // multiple * multiple - side
            for side in image.shape[2:]
        ]
        return F.pad(image, (0, padding[1], 0, padding[0]), mode="replicate")

    def check_size(self, height: int, width: int) -> None:
        """Raise `UserError` unless `height` and `width` satisfy `size_multiple` and `min_size`."""
        if height % self.size_multiple or width % self.size_multiple or min(height, width) < self.min_size:
            raise UserError(
                f"{type(self).__name__} needs sides that are multiples of {self.size_multiple} and at least "
                f"{self.min_size}, not {width}x{height}."
            )

    @property
    def _takes_condition(self) -> bool:
        return self._stages_take_condition and bool(self.style_dim or self.num_domains)

    def _collect_taps(self, stages: Iterable[tuple[str, Tensor]], names: Sequence[str]) -> list[Tensor]:
        taps = {}
        for name, value in stages:
            if name in names:
                taps[name] = value
            if taps.keys() == set(names):
                return [taps[name] for name in names]
        raise UserError(f"{type(self).__name__} yields no tap named '{min(set(names) - taps.keys())}'.")

    def _create_translation(self, image: Tensor, output: Tensor, *taps: Tensor) -> Translation:
        if output.shape[1] != self.raw_channels:
            name = type(self).__name__
            raise UserError(f"{name}'s output must have raw_channels={self.raw_channels}, not {output.shape[1]}.")
        output, masks = (
            (output, None) if self.focus is None else self.focus(output, convert_channels(image, self.out_channels))
        )
        return Translation(output, masks, list(taps))


def _check_condition_shape(owner: str, field: str, value: Tensor, batch_size: int, parameter: str, size: int) -> None:
    if not size:
        raise UserError(f"{owner} has {parameter}=0, so it takes no {field}.")
    if value.shape != (batch_size, size):
        raise UserError(
            f"{owner} has {parameter}={size}, so the {field} of {batch_size} images must have the shape "
            f"{[batch_size, size]}, not {list(value.shape)}."
        )
