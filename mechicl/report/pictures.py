"""An episode's pictures, or stand-ins where the model's data is not at hand."""

import base64
import io
import shlex

from jaxtyping import Float
from PIL import Image
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.task.episodes import Episodes
from mechicl.task.images.glyphs import drawings_of

_MOST_PIXELS = 56


def pictures(model: HookedModel, episode: Episodes) -> list[str]:
    """As data URIs. A class's stand-in is a synthetic character, drawn afresh for each place."""
    if model.has_pixels:
        return [_data_uri(image) for image in model.pixels(episode.tokens)[0]]
    classes = episode.classes[0].tolist()
    drawings = {each: drawings_of(each, _MOST_PIXELS) for each in set(classes)}
    return [_data_uri(drawings[each][slot % len(drawings[each])]) for slot, each in enumerate(classes)]


def command_for_pictures(model: HookedModel) -> str:
    data = "omniglot" if model.config.data == "omniglot" else "FOLDER_OF_ITS_IMAGES"
    return f"python -m mechicl.report --checkpoint {shlex.quote(model.cfg.model_name)} --data {data}"


def _data_uri(pixels: Float[Tensor, "size size"]) -> str:
    image = Image.fromarray((pixels.clamp(0, 1) * 255).byte().cpu().numpy())
    image.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    image.save(buffer := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
