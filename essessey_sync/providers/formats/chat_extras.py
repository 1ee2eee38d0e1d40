"""What a Chat delta carries beside text, reasoning and calls: images, audio and a host's own."""

from base64 import b64encode

from essessey_sync.core.jsontext import encode
from essessey_sync.providers.fields import Json, blob, mapping, mappings, only, string
from essessey_sync.providers.formats.chat_reasoning import PROSE_PARTS, REASONING_FIELDS
from essessey_sync.providers.round_writer import Part, RoundWriter

_READ_ELSEWHERE = REASONING_FIELDS | {"role", "refusal", "tool_calls", "function_call"}


class Extras:
    def __init__(self, writer: RoundWriter) -> None:
        self._writer = writer
        self._audio: Part | None = None
        self._audio_rest = b""  # Base64 is joined only at multiples of three bytes.
        self._others: dict[bytes, Json] = {}  # By their JSON, as hosts repeat them.

    def feed(self, delta: Json) -> None:
        for field, value in delta.items():
            if not value or isinstance(value, str) or field in _READ_ELSEWHERE:
                continue  # A string of any other name is a label, such as Groq's `channel`.
            items = value if isinstance(value, list) else [value]
            if field == "audio":
                self._add_audio(mapping(value))
            elif field == "annotations":
                for note in mappings(value):
                    self._writer.cite(_flattened(note, "annotation"))
            elif field == "citation":
                self._writer.cite(mapping(value))
            elif field in ("images", "content"):
                self._add_media(field, items)
            else:
                self._add_others(field, items)

    def conclude(self) -> None:
        if self._audio is not None:
            self._audio.extend("data", b64encode(self._audio_rest).decode())
        for block in self._others.values():
            self._writer.pass_through(block)

    def _add_media(self, field: str, items: list[object]) -> None:
        for item in items:
            if isinstance(item, dict) and (
                field == "images" or item.get("type") not in PROSE_PARTS
            ):
                block = _flattened(item, "image_url")
                if len(block) > 1:
                    self._writer.pass_through(block)

    def _add_others(self, field: str, items: list[object]) -> None:
        """These wait for the end, or one that came with every token would cut the text up."""
        for item in items:
            if isinstance(item, dict) and any(item.values()):
                kind = {"kind": item["type"]} if "type" in item else {}
                block = {**item, **kind, "type": field}
                self._others[encode(block)] = block

    def _add_audio(self, audio: Json) -> None:
        sound = self._audio_rest + blob(audio.get("data"))
        if self._audio is None:
            self._audio = self._writer.part({"type": "audio", **only(audio, "id"), "data": ""})
            self._audio.begin()
        whole = len(sound) - len(sound) % 3
        self._audio_rest = sound[whole:]
        self._audio.extend("data", b64encode(sound[:whole]).decode())
        self._writer.write_text(string(audio.get("transcript")))


def _flattened(item: Json, usual_type: str) -> Json:
    """Turn `{"type": T, T: {...}}` into one object, so that a long string in it can be split."""
    kind = string(item.get("type")) or usual_type
    inner = item.get(kind)
    return {**(inner if isinstance(inner, dict) else item), "type": kind}
