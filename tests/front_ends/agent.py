"""The real AG-UI client, as one tab holds it."""

import secrets


class Tab:
    def __init__(self, node, url, chat):
        self._node = node
        self._handle = node("open", url=url, threadId=chat)

    def do(self, command, **options):
        return self._node(command, tab=self._handle, **options)

    def send(self, question):
        self.do("run", add=[{"id": secrets.token_hex(4), "role": "user", "content": question}])

    def ended(self):
        """Wait for the run, to which the client must not have objected."""
        run = self.do("ended")
        assert (run.get("thrown"), run["warnings"]) == (None, [])
        return run

    def ask(self, question):
        self.send(question)
        return self.ended()

    def run(self, **parameters):
        self.do("run", **parameters)
        return self.ended()

    def said(self, role="assistant"):
        return "".join(m.get("content", "") for m in self.do("messages") if m["role"] == role)
