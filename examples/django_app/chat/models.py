from django.conf import settings
from django.db import models

from essessey_sync import ParsedStream


class Exchange(models.Model):
    """A question, and its answer as of the last part that has ended."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE)
    message_id = models.CharField(max_length=64, unique=True)
    question = models.TextField()
    saved_answer = models.JSONField(null=True)
    part = models.PositiveIntegerField(default=0)

    @property
    def answer(self) -> ParsedStream:
        if self.saved_answer is None:
            return ParsedStream(message_id=self.message_id)
        return ParsedStream.from_dict(self.saved_answer)
