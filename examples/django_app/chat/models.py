from django.conf import settings
from django.db import models

from essessey_sync import ParsedStream


class Exchange(models.Model):
    """A question, and its answer once the turn has ended."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE)
    message_id = models.CharField(max_length=64, unique=True)
    question = models.TextField()
    saved_answer = models.JSONField(null=True)

    @property
    def answer(self) -> ParsedStream | None:
        return None if self.saved_answer is None else ParsedStream.from_dict(self.saved_answer)
