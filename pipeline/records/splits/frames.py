"""Video frames as PNG images."""

from io import BytesIO
from typing import Any

import numpy as np

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # By number of channels.
_CHANNELS = {mode: count for count, mode in _MODES.items()} | {"1": 1, "P": 3}


class BadFrame(Exception):
    """A record's image cannot be one of the video's frames."""


def pillow() -> Any:
    try:
        from PIL import Image, PngImagePlugin
    except ImportError:
        raise ImportError("video needs Pillow: install the `video` extra") from None
    return Image, PngImagePlugin.PngImageFile


def encode_frames(frames: np.ndarray) -> list[bytes]:
    from_array, encoded = pillow()[0].fromarray, []
    for frame in frames[..., 0] if frames.shape[-1] == 1 else frames:
        from_array(frame).save(stream := BytesIO(), "PNG")
        encoded.append(stream.getvalue())
    return encoded


class FrameDecoder:
    def __init__(self) -> None:
        self._open = pillow()[1]

    def shape(self, encoded: bytes) -> tuple[int, int, int]:
        """Reads only the image's header."""
        return self._header(encoded)[1]

    def _header(self, encoded: bytes) -> tuple[Any, tuple[int, int, int]]:
        try:
            image = self._open(BytesIO(encoded))
        except Exception as error:  # Pillow has no one type for a damaged image.
            raise BadFrame(f"the frame is not a sound PNG image: {error}") from None
        if image.mode not in _CHANNELS:
            raise BadFrame("the frame has more than 8 bits a channel")
        return image, (image.height, image.width, _CHANNELS[image.mode])

    def decode(self, encoded: bytes, frame: np.ndarray) -> None:
        """Fills `frame`. An image of another shape is refused before it is inflated."""
        image, shape = self._header(encoded)
        if shape != frame.shape:
            raise BadFrame(f"the frame has shape {shape}, but the first has {frame.shape}")
        try:
            if image.mode != _MODES[shape[2]]:
                image = image.convert(_MODES[shape[2]])
            frame.reshape(-1).data[:] = image.tobytes()
        except Exception as error:
            raise BadFrame(f"the frame is not a sound PNG image: {error}") from None
