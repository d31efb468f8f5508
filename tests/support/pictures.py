"""Pictures that are only a header and some noise."""

import base64
import random
import struct


def png(width, height, size=100):
    header = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII5B", 13, b"IHDR", width, height, 8, 2, 0, 0, 0)
    return base64.b64encode(header + random.Random(0).randbytes(size)).decode()


def picture(format, data):
    url = f"data:image/png;base64,{data}"
    return {
        "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        "openai-chat": {"type": "image_url", "image_url": {"url": url}},
        "openai-responses": {"type": "input_image", "image_url": url},
        "gemini": {"inlineData": {"mimeType": "image/png", "data": data}},
    }[format]


def showing(format, data):
    """A user message."""
    return {"role": "user", "parts" if format == "gemini" else "content": [picture(format, data)]}
