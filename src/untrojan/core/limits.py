"""Sizes past which input is refused. docs/formats.md lists them."""

from untrojan.core.errors import UntrojanError

IMAGE_PIXELS = 128_000_000
INPUT_SIDE = 2048
CLASSES = 100_000
MODEL_BYTES = 16 * 2**30
TENSOR_VALUES = 2**31
IMAGE_FILES = 20_000_000
CONFIG_NUMBER = 2**20  # any width, depth or count in a model's config
TEXT_BYTES = 32 * 2**20
WAIVER_BYTES = 2**20
SAMPLE_VALUES = 2**28  # a sample of images is cut to fit this, 1 GiB of float32


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise UntrojanError(f"{what} is {amount:,}, past the limit of {limit:,}; use a smaller one.")
