"""A link that delays messages, splits batches anywhere, and loses what is in flight."""


class Pipe:
    """One direction, in order."""

    def __init__(self, world, receive):
        self.world, self.receive = world, receive
        self.flying = []
        self.open = True

    def send(self, messages):
        if messages and self.open:
            if not self.flying:
                self._deliver_soon()
            self.flying += messages

    def _deliver_soon(self):
        self.world.after(self.world.lag(), self._deliver)

    def _deliver(self):
        if not self.flying:
            return
        chance, count = self.world.chance, len(self.flying)
        if count > 1 and chance.random() < 0.2:
            count = chance.randrange(1, count)
            self._deliver_soon()
        messages, self.flying = self.flying[:count], self.flying[count:]
        self.world.events += count - 1
        self.receive(messages)

    def cut(self):
        """Some of what was sent still arrives."""
        self.open = False
        messages, self.flying = self.flying[: self.world.chance.randint(0, len(self.flying))], []
        if messages:
            self.receive(messages)
