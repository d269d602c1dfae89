"""An episode's pictures, or stand-ins where the model's data is not at hand."""

import base64
import io
import shlex

from jaxtyping import Float
from PIL import Image
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.studies.shared.pictures import Pictures
from mechicl.task.episodes import Episodes

_MOST_PIXELS = 56


def pictures(model: HookedModel, episode: Episodes) -> list[str]:
    """As data URIs."""
    return [_data_uri(image) for image in Pictures.of(model, episode.tokens[0, ::2]).pixels]


def command_for_pictures(model: HookedModel) -> str:
    data = "omniglot" if model.config.data == "omniglot" else "FOLDER_OF_ITS_IMAGES"
    return f"python -m mechicl.report --checkpoint {shlex.quote(model.cfg.model_name)} --data {data}"


def _data_uri(pixels: Float[Tensor, "size size"]) -> str:
    image = Image.fromarray((pixels.clamp(0, 1) * 255).byte().cpu().numpy())
    image.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    image.save(buffer := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
